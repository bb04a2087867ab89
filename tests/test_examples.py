"""The examples, small. Each must get its answer right, and draw its picture."""

import re

import cavity
import denoise
import jax
import matplotlib.image
import numpy as np
import pytest
import wave_inversion
from support import assert_close, kernel_calls

import stridewise as sw


@pytest.fixture
def run(tmp_path, capsys):
    """Gives the number that follows each colon in what an example prints."""

    def run(example, *words):
        example.main([*words, "-o", str(picture := tmp_path / "picture.png")])
        assert matplotlib.image.imread(picture).std() > 0.1
        return [*map(float, re.findall(r": ([\d.e-]+)", capsys.readouterr().out))]

    return run


def test_the_cavity_is_within_two_percent_of_ghia(run):
    (percent,) = run(cavity, "--size", "32")
    assert percent < 2


def test_the_inversion_finds_what_was_hidden(run):
    misfit, percent = run(wave_inversion, "--size", "48", "--iterations", "25")
    assert misfit < 0.01 and percent < 10


def test_the_inversions_gradient_is_that_of_xla():
    truth = wave_inversion.hidden_speed(32)
    args = np.ones_like(truth), jax.jit(wave_inversion.record)(truth)
    ours = sw.jit(gradient := jax.grad(wave_inversion.misfit), fallback=False)
    assert_close(ours(*args), jax.jit(gradient)(*args), 1e-3)
    assert kernel_calls(ours, *args) == 1


def test_the_filter_removes_noise(run):
    before, after = run(denoise, "--size", "100")
    assert after < before / 3


def test_the_filter_is_the_bilateral_one():
    picture, reach = denoise.sample_picture(70)[1][:21], denoise.REACH
    padded = np.pad(picture, reach, constant_values=100)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * reach + 1,) * 2)
    distances = ((np.indices(windows.shape[2:]) - reach) ** 2).sum(0) / denoise.SPREAD**2
    unlike = ((windows - picture[..., None, None]) / denoise.TOLERANCE) ** 2
    want = np.average(windows, (2, 3), np.exp(-0.5 * (distances + unlike)))
    np.testing.assert_allclose(denoise.denoise(picture), want, 1e-4, 1e-6)
