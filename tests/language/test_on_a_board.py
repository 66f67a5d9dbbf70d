"""A language model whose key-value cache stays in a board's memory."""

import numpy as np

import systolica
from tests.sim.test_board_memories import GoldenBoard, device_on


def test_a_token_takes_little_of_the_line(model):
    board = GoldenBoard()
    on_board = systolica.LanguageModel(model.program, device_on(board))
    traffic = []
    written = on_board.generate(
        "Once", 8, on_text=lambda _: traffic.append((board.sent, board.fetched))
    )
    assert written.tokens == model.generate("Once", 8).tokens
    language = model.program.language
    sent, fetched = np.subtract(traffic[-1], traffic[0]) / 7
    assert 0 < fetched <= 4 * language.vocabulary + 2 * 48
    assert 0 < sent < 1000


def test_two_texts_that_take_turns_keep_their_caches(model):
    on_board = systolica.LanguageModel(model.program, device_on(GoldenBoard()))
    logits = []
    for each in model, on_board:
        sessions = each._session(), each._session()
        logits.append([sessions[n % 2].decode(token) for n, token in enumerate(range(5, 11))])
    assert np.array_equal(*logits)
