import numpy as np
import pytest
import soundfile

from omni_rl.core.errors import BadRowError
from omni_rl.core.types import Media, Waveform
from omni_rl.media.audio import load_audio, wav_bytes
from tests.support.tables import tone, write_clip


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate", "channels", "tolerance"),
    [
        ("wav", "PCM_16", 16_000, 1, 1e-3),
        ("wav", "PCM_U8", 8_000, 1, 2e-2),
        ("wav", "PCM_24", 44_100, 2, 1e-3),
        ("wav", "FLOAT", 96_000, 6, 1e-3),
        ("flac", "PCM_16", 22_050, 2, 1e-3),
        ("ogg", "VORBIS", 48_000, 2, 5e-2),
        ("mp3", "MPEG_LAYER_III", 44_100, 2, 5e-2),
    ],
)
def test_any_file_gives_the_tone_at_16_khz(tmp_path, suffix, subtype, rate, channels, tolerance):
    path = tmp_path / f"clip.{suffix}"
    soundfile.write(path, np.tile(tone(440, 0.5, rate)[:, None], channels), rate, subtype)
    samples = load_audio(Media(path))
    assert (samples.dtype, samples.shape) == (np.float32, (8000,))
    np.testing.assert_allclose(samples[800:-800], tone(440, 0.5)[800:-800], atol=tolerance)
    np.testing.assert_array_equal(load_audio(Media(path.read_bytes())), samples)


def test_channels_are_averaged():
    stereo = np.stack([tone(), np.zeros_like(tone())], axis=1)
    np.testing.assert_array_equal(load_audio(Media(Waveform(stereo, 16_000))), tone() / 2)


@pytest.mark.parametrize(
    "source", [wav_bytes(tone(333, 1)), Waveform(tone(333, 1), 16_000)], ids=type
)
def test_a_stretch_is_cut_out_and_can_be_silenced(source):
    stretch = load_audio(Media(source, start=0.25, end=0.5), max_seconds=0.3)
    np.testing.assert_allclose(stretch, tone(333, 1)[4000:8000], atol=1e-4)
    assert load_audio(Media(source, start=0.5, end=9, silenced=True)).tolist() == [0] * 8000
    with pytest.raises(BadRowError, match="has nothing from 2 s"):
        load_audio(Media(source, start=2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no audio file"),
        (b"", "is empty"),
        (wav_bytes(np.zeros(0)), "is empty"),
        (b"<html>404</html>", "corrupt"),
        (wav_bytes(tone())[:1000], "cut off"),
    ],
    ids=["missing", "no bytes", "no frames", "not audio", "half a file"],
)
def test_an_unfit_file_is_named(tmp_path, content, message):
    path = tmp_path / "clip.wav"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BadRowError, match=message) as caught:
        load_audio(Media(path))
    assert str(path) in str(caught.value)


def test_a_wav_written_to_a_pipe_is_whole():
    content = wav_bytes(tone())
    assert len(load_audio(Media(content[:40] + b"\xff" * 4 + content[44:]))) == 1600


def test_samples_must_be_finite():
    with pytest.raises(BadRowError, match="NaN"):
        load_audio(Media(Waveform(np.array([0.0, np.nan]), 16_000)))


def test_a_long_clip_is_refused_from_its_header(tmp_path):
    path = write_clip(tmp_path / "long.flac", seconds=20)
    path.write_bytes(path.read_bytes()[:200])  # decoding this would fail in another way
    with pytest.raises(BadRowError, match=r"lasts 20.00 s, more than data.max_clip_seconds=5"):
        load_audio(Media(path), max_seconds=5)


def test_a_path_may_be_given_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Media("a.wav") == Media(write_clip(tmp_path / "a.wav"))
    assert len(load_audio(Media("a.wav"))) == 1600
