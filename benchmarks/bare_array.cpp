// Turns the bare array's clock as many times as the argument says.

#include <cstdlib>

#include "Vsystem.h"

int main(int, char** argv) {
    VerilatedContext context;
    context.threads(1);
    Vsystem top(&context);
    for (long cycles = std::atol(argv[1]); cycles--;)
        for (int level : {0, 1}) {
            top.clk = level;
            top.eval();
        }
}
