// For each line of stdin, sets the input's words, turns the clock, and prints the output's.

#include <cstdio>

#include "Vsystem.h"

int main() {
    Vsystem top;
    for (;;) {
        for (auto& word : top.i.m_storage)
            if (std::scanf("%x", &word) != 1) return 0;
        for (int level : {0, 1}) {
            top.clk = level;
            top.eval();
        }
        for (int index = sizeof(top.o) / 4; index--;) std::printf("%08x", top.o[index]);
        std::puts("");
    }
}
