"""The `eval` command: ask a model every question, with its audio and with silence."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omni_rl.core.errors import BadRowError, OmniError, UserError
from omni_rl.core.seeds import derive_seed
from omni_rl.core.types import SamplingParams, Task
from omni_rl.engine.bad_rows import skip_or_raise
from omni_rl.engine.episodes import Episodes, together
from omni_rl.engine.eval_folder import ReplyLog, claim, with_folder
from omni_rl.engine.eval_options import EvalOptions
from omni_rl.engine.eval_rows import select_rows
from omni_rl.engine.event_loop import open_event_loop
from omni_rl.engine.report import write_report
from omni_rl.engine.score_text import describe
from omni_rl.engine.scorecard import Answered, Reply, Scorecard, without_media, write_json
from omni_rl.engine.splits import cap
from omni_rl.engine.subjects import Subject, file_stamp, open_subject
from omni_rl.engine.ticker import Ticker

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 32


@dataclass(frozen=True)
class _Question:
    task: Task  # without its media
    keys: tuple[str, ...]  # of its replies in the log
    silent_keys: tuple[str, ...]


def evaluate(options: EvalOptions) -> dict[str, Any]:
    """Evaluate, or resume, and return the content of eval.json."""
    options = with_folder(options)
    folder, data = options.run.dir, options.data
    assert folder is not None
    split, tasks = select_rows(data, options.eval.split, strict=data.on_bad_row == "error")
    tasks = cap(tasks, options.eval.limit, data.seed)
    with claim(folder, options) as replies:
        log.info("Evaluating %d rows (split %s) into %s", len(tasks), split, folder)
        if replies.replies:
            log.info("%d replies from an earlier start are kept.", len(replies.replies))
        with open_event_loop() as loop, ExitStack() as stack:
            subject = open_subject(options, tasks, stack)
            stack.callback(lambda: loop.run(subject.chat.close()))
            episodes = Episodes(options.env.build(), subject.chat)
            stack.callback(lambda: loop.run(episodes.close()))
            exam = _Exam(options, subject, episodes, replies)
            loop.run(exam.run(len(tasks)))
        if not exam.questions:
            raise UserError("No row is usable. The warnings above say why.")
        notes = {"split": split, "skipped": len(tasks) - len(exam.questions)}
        card = Scorecard(data, exam.answered(), options.eval.by, notes)
        write_json(folder / "predictions.json", card.predictions())
        write_json(folder / "eval.json", summary := card.summary())
        report = write_report([folder])
    print(f"{describe(summary)}\nWrote {folder / 'eval.json'} and {report}")
    if exam.failures:
        raise OmniError(
            f"{len(exam.failures)} episodes failed and count as wrong. The same command asks "
            f"them again. The first: {exam.failures[0]}"
        )
    return summary


class _Exam:
    """Runs the episodes whose replies the log lacks."""

    def __init__(
        self, options: EvalOptions, subject: Subject, episodes: Episodes, replies: ReplyLog
    ) -> None:
        self._options, self._subject = options, subject
        self._episodes, self._log = episodes, replies
        self._failures_in_a_row = 0
        self.questions: list[_Question] = []
        self.failures: list[str] = []

    async def run(self, rows: int) -> None:
        async def work() -> None:
            for key, task, sample in pending:
                await self._ask(key, task, sample)

        with Ticker("Evaluating", rows) as ticker:
            pending = self._pending(rows, ticker)  # shared, so each episode goes to one worker
            await together(work() for _ in range(self._options.eval.concurrency))

    def answered(self) -> list[Answered]:
        find = self._log.replies.get
        return [
            Answered(q.task, tuple(map(find, q.keys)), tuple(map(find, q.silent_keys)))
            for q in self.questions
        ]

    def _pending(self, rows: int, ticker: Ticker) -> Iterator[tuple[str, Task, int]]:
        settings = self._options.eval
        for index in range(rows):
            if task := self._read(index):
                silent = task.silenced() if settings.silent and task.audible else None
                question = _Question(without_media(task), self._keys(task), self._keys(silent))
                self.questions.append(question)
                for asked, keys in ((task, question.keys), (silent, question.silent_keys)):
                    for sample, key in enumerate(keys):
                        if asked and key not in self._log.replies:
                            yield key, asked, sample
            ticker.tick()

    def _read(self, index: int) -> Task | None:
        try:
            return self._subject.read(index)
        except BadRowError as error:
            skip_or_raise(error, self._options.data)
            return None

    def _keys(self, task: Task | None) -> tuple[str, ...]:
        """A reply is reused only for the same weights, text and clips."""
        if task is None:
            return ()
        files = [media.source for media in task.media if isinstance(media.source, Path)]
        parts = [[p if isinstance(p, str) else p.digest for p in m.parts] for m in task.messages]
        content = repr((self._subject.stamp, task.id, parts, file_stamp(files)))
        digest = hashlib.blake2b(content.encode(), digest_size=12).hexdigest()
        return tuple(f"{digest}-{sample}" for sample in range(self._options.eval.samples))

    async def _ask(self, key: str, task: Task, sample: int) -> None:
        sampler = self._options.sampler
        seed = derive_seed(self._options.run.seed, task.id, sample)
        params = SamplingParams(sampler.max_new_tokens, sampler.temperature, seed)
        episode = await self._episodes.run(task, params)
        if episode.status == "failed":
            self.failures.append(f"{task.label}: {episode.error}")
            self._failures_in_a_row += 1
            if self._failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
                raise OmniError(
                    f"Stopped after {_MAX_FAILURES_IN_A_ROW} failed episodes in a row. The same "
                    f"command resumes. The last: {self.failures[-1]}"
                )
            return
        self._failures_in_a_row = 0
        reply = replace(
            Reply.from_response(episode.response),
            truncated=episode.status == "truncated",
            verdict=episode.correct,
            reward=episode.reward if episode.rewards else None,
            metrics=dict(episode.metrics),
        )
        self._log.add(key, task.id, reply)
