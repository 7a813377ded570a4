import math

import numpy as np

import tformer
from tformer.layers.sequence import count_positions


def test_an_odd_width_at_position_zero():
    assert tformer.sinusoidal_positions(np.array([0]), 5).tolist() == [[0, 1, 0, 1, 0]]


def test_sinusoids_follow_the_papers_formula():
    expected = [
        [(math.cos if i % 2 else math.sin)(pos / 10000 ** ((i - i % 2) / 12)) for i in range(12)]
        for pos in range(200)
    ]
    np.testing.assert_allclose(
        tformer.sinusoidal_positions(np.arange(200), 12), expected, atol=3e-5
    )


def test_positions_count_within_each_segment():
    segments = np.array([[0, 0, 1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 1, 1, 1, 1]])
    assert count_positions(8, segments).tolist() == [[0, 0, 0, 1, 2, 0, 1, 0], list(range(8))]


def test_the_masks():
    assert tformer.causal_mask(2).tolist() == [[True, False], [True, True]]
    assert tformer.causal_mask(1, 3, offset=1).tolist() == [[True, True, False]]
    assert tformer.segment_mask([1, 2, 0], [2, 0]).astype(int).tolist() == [[0, 0], [1, 0], [0, 0]]
