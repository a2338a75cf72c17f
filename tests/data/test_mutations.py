"""Whatever is done to a file, reading it ends in tasks or a `UserError`."""

import copy
import faulthandler
import gzip
import json
import random
from collections import Counter

import pandas as pd
import pyarrow as pa
import pytest

from omni_rl.core.errors import UserError
from omni_rl.data.sets.asr.options import AsrOptions
from omni_rl.data.sets.audio_folder import AudioFolderOptions
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.data.sets.mcq import McqOptions
from omni_rl.data.sets.preference import PreferenceOptions
from tests.support.tables import faults, question, write_clip, write_jsonl

ROUNDS = 30
CALL = {"function": {"name": "alarm", "arguments": {"hour": 7}}}
AROUND = {"system": "Be brief.", "history": [["Hi", "Hello"]], "tools": [CALL]}
AROUND |= {"chat_template_kwargs": {"enable_thinking": True}, "extra_info": {"file": "0.wav"}}
TIMED = {**AROUND, "audio": "0.wav", "offset": 0.01, "duration": 0.05}
TURNS = [
    {"from": "User", "type": "audio", "value": "0.wav", "duration": 0.05},
    {"role": "assistant", "content": "é", "tool_calls": [CALL], "reasoning_content": "Hm."},
    {"role": "tool", "content": "ok", "loss": False},
    {"role": "user", "content": [{"type": "audio", "audio": {"path": "0.wav"}, "end": 0.05}]},
]
REPLY = [{"role": "assistant", "content": "Ann"}]
SAMPLES = {
    McqOptions: [question(n, **TIMED, image="C:\\a\\i.png") for n in range(2)],
    AudioFolderOptions: [{**TIMED, "label": label} for label in ("dog", "cat")],
    AsrOptions: [{**TIMED, "text": text} for text in ("é", "b")],
    ChatOptions: [{**AROUND, "prompt": TURNS, "completion": REPLY, "options": ["A. x", "B. y"]}]
    * 2,
    PreferenceOptions: [{**AROUND, "prompt": TURNS, "chosen": REPLY, "rejected": "Bo"}] * 2,
}
PIECES = [*(bytes([byte]) for byte in b"\"',;\t\n\r\\[]{}:\0\xff"), b"\xef\xbb\xbf", b"1e999", b""]
VALUES = [None, True, -1, 1e308, 10**400, float("nan"), "", " ", "\0.wav", "[", "[]", "{}", "['"]
VALUES += ["<audio>", "audio", "function_call", "\ud800", "~x/a.wav", "C:", "x" * 300 + ".wav"]
VALUES += [[], {}, [[]], [{}], [None], [1, 2], {"role": []}, {"bytes": "?"}, {"name": "f"}, TURNS]


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(120, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def outcome(reader, path):
    try:
        return "refused" if faults(reader(path=str(path)).build().train) else "read"
    except UserError:
        return "refused"


def save(rows, path):
    frame = pd.DataFrame(rows)
    match path.suffix:
        case ".csv":
            frame.to_csv(path)
        case ".json":
            frame.to_json(path)
        case ".xlsx":
            frame.to_excel(path)
        case ".gz":
            path.write_bytes(gzip.compress(frame.to_csv().encode("utf-16"), mtime=0))
        case ".arrow":
            table = pa.Table.from_pandas(frame.map(str))
            with pa.ipc.new_stream(path, table.schema) as file:
                file.write(table)
        case _:
            write_jsonl(path, rows)


@pytest.mark.parametrize("reader", SAMPLES)
@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "csv.gz", "xlsx", "arrow"])
def test_mutated_bytes(tmp_path, reader, suffix):
    write_clip(tmp_path / "0.wav")
    save(SAMPLES[reader], path := tmp_path / f"rows.{suffix}")
    assert outcome(reader, path) == "read"
    clean, rng, outcomes = path.read_bytes(), random.Random(f"{reader}{suffix}"), Counter()
    for _ in range(ROUNDS):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at, piece = rng.randrange(len(content) + 1), rng.choice(PIECES)
            content[at : at + rng.choice([0, len(piece), len(piece), 40, len(content)])] = piece
        path.write_bytes(content)
        outcomes[outcome(reader, path)] += 1
    assert outcomes["refused"]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


@pytest.mark.parametrize("reader", SAMPLES)
def test_mutated_values(tmp_path, reader):
    write_clip(tmp_path / "0.wav")
    rng, outcomes = random.Random(str(reader)), Counter()
    for _ in range(5 * ROUNDS):
        rows = json.loads(json.dumps(SAMPLES[reader]))
        for holder, key in rng.sample(list(places(rows[0])), rng.randint(1, 2)):
            holder[key] = copy.deepcopy(rng.choice(VALUES))
        outcomes[outcome(reader, write_jsonl(tmp_path / "rows.jsonl", rows))] += 1
    assert outcomes["read"] and outcomes["refused"]
