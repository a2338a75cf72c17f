"""`data=transcripts`."""

from pathlib import Path

from omni_rl import DataOptions, Media, Message, Splits, Task, UserError

_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")


class TranscriptsOptions(DataOptions):
    """A folder of clips, each with its transcript in a .txt file of the same name."""

    instruction: str = "Write down what is said."
    """The text after the audio."""

    def build(self) -> Splits:
        if not self.path or not (root := Path(self.path)).is_dir():
            raise UserError(f"data=transcripts needs a folder as data.path, not {self.path}.")
        clips = sorted(path for path in root.rglob("*") if path.suffix.lower() in _SUFFIXES)
        return Splits([self._task(clip, root) for clip in clips])

    def _task(self, clip: Path, root: Path) -> Task:
        try:
            text = clip.with_suffix(".txt").read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise UserError(f"{clip} has no readable transcript: {error}") from None
        return Task(
            id=clip.relative_to(root).as_posix(),
            messages=(Message("user", (Media(clip), self.instruction)),),
            answer=text,
            demonstration=text,
            origin=str(clip),
        )
