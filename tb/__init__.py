"""cocotb testbenches and bus drivers."""

from systolica.extras import needs

with needs("tb", "systolica.tb"):
    import cocotb  # noqa: F401
    import cocotbext.axi  # noqa: F401
