"""A slice of `make verify`, on the simulators that the other tests have built."""

import re

from systolica import load
from systolica.isa import instructions as isa
from systolica.isa.instructions import modes
from systolica.sim.golden import activation
from verify import campaign, cover
from verify.__main__ import main


def test_a_short_run_finds_no_failure_and_does_not_claim_the_target(tmp_path, capsys):
    line = f"--only random --configs 3 --instructions 9000 --jobs 1 --folder {tmp_path}"
    assert main(line.split()) == 1
    printed = capsys.readouterr().out
    assert re.search(r"over 3, in [\d,]+ cycles; 0 failures +\| NO", printed)
    missed = re.findall(r"not covered: (\w+)", printed)
    assert "config" in missed
    assert len(missed) < 50


def test_the_configs_of_any_seed_come_to_every_point_of_the_configs():
    wanted = {name for name in cover.points() if name.startswith("config:")}
    for seed in range(20):
        numbers = campaign.config_numbers(seed, campaign.CONFIGS)
        configs = {campaign.case_of(n * campaign.SEEDS_PER_CONFIG).hardware for n in numbers}
        assert len(configs) == campaign.CONFIGS
        assert wanted <= set().union(*map(cover.of_config, configs))


def test_a_failure_is_found_replayed_and_shrunk(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(activation._ARITHMETIC, modes.Softmax, lambda _: 0)
    failures = campaign.run_cases(0, 10_000).failures
    seed = min(failures, key=lambda seed: len(campaign.case_of(seed).code))
    arguments = ["--replay", str(seed), "--folder", str(tmp_path)]
    assert main(arguments) == 1
    assert failures[seed] in capsys.readouterr().out
    program = load(tmp_path / f"case-{seed}.program")
    code = program.instructions(program.steps[0])
    assert len(code) <= 8
    assert any(getattr(i, "function", None) == isa.Function.SOFTMAX for i in code)
    monkeypatch.undo()
    assert main(arguments) == 0
