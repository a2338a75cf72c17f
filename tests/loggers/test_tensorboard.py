import io

import pytest
import soundfile

from omni_rl import RunInfo
from omni_rl.loggers.tensorboard import TensorBoardOptions

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_a_resumed_run_shows_each_step_once(tmp_path, samples):
    for first_step, losses in ((1, [1.0, 2.0, 9.0]), (3, [3.0, 4.0])):
        logger = TensorBoardOptions().build(RunInfo(tmp_path, "id", {"lr": 0.5}, first_step))
        for step, loss in enumerate(losses, first_step):
            logger.log(step, {"loss": loss}, samples if step == 4 else ())
        logger.close()
    read = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in read.Scalars("loss")] == [(1, 1), (2, 2), (3, 3), (4, 4)]

    def text(tag):
        return read.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()

    assert "lr: 0.5" in text("config")
    assert "    response: <answer>a tone</answer>" in text("samples/0")
    (clip,) = read.Audio("samples/0/clip_0")
    assert soundfile.info(io.BytesIO(clip.encoded_audio_string)).duration == 0.5
