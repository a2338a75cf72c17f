"""The base of every data set that is kept in tables."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import PrivateAttr

from omni_rl.core.errors import BadRowError, UserError, did_you_mean
from omni_rl.core.hub import locate
from omni_rl.core.options import DataOptions
from omni_rl.core.sequences import LazySequence
from omni_rl.core.types import Splits, Task
from omni_rl.data.tables.paths import windows_prefix
from omni_rl.data.tables.rows import Row, Table, column_key
from omni_rl.data.tables.tables import VALIDATION_NAMES, check_shards, find_tables, read_table
from omni_rl.data.tables.text_files import Encoding

# Takes a row and the id to give it. A `BadRowError` that it raises gets the row's place in front.
RowParser: TypeAlias = Callable[[Row, str], Task]


class TableTasks(LazySequence[Task]):
    """A table's tasks."""

    def __init__(self, table: Table, read: Callable[[int], Task], asked: set[str]) -> None:
        super().__init__(table.length, read)
        self._columns = table.columns
        self.asked = asked  # the `column_key` of each column that a row has used so far
        self.fingerprint = table.fingerprint

    def unread_columns(self) -> list[str]:
        """The columns that none of the rows read so far has used, other than as metadata."""
        return [column for column in self._columns if column_key(column) not in self.asked]


class TableDataOptions(DataOptions):
    """Finds the files and splits. A subclass says how a row becomes a task."""

    subset: str | None = None
    """The folder inside `data.path` to read, for a set with several configurations."""
    train_split: str = "train"
    """The split to train on."""
    validation_split: str | None = None
    """The split to validate and evaluate on. By default `validation`; in `eval`, `test`."""
    validation_path: str | None = None
    """A second Hub id, folder or file, to validate on."""
    validation_sets: dict[str, str] = {}
    """Further sets to validate on, each reported under its name: {name: path, ...}."""
    media_root: Path | None = None
    """Where relative paths start. By default the table's folder, then `data.path`, then `.`."""
    encoding: Encoding = "utf-8"
    """Of CSV and JSON files that have no byte-order mark."""
    ids: Literal["column", "position"] = "column"
    """`position` numbers the rows even if they have an id column."""
    group_by: str | None = None
    """A column whose rows with one value stay on one side. By default the speaker's, if any."""

    _tables: Mapping[str, Table] = PrivateAttr(default={})

    @abstractmethod
    def row_parser(self, table: Table) -> RowParser:
        """Inspect the table's columns, and return the function that turns a row into a task."""

    def expected_columns(self) -> Collection[str]:
        """Names that tell a CSV's header from a title above it."""
        return ()

    def id_column(self, table: Table) -> str | None:
        return table.find("id", None, ["id"])

    def build(self) -> Splits:
        splits = self._openers(self.path)
        train: Sequence[Task] = ()
        if self.train_split in splits:
            train = self.tasks(splits.pop(self.train_split)())
        elif self.train_split != "train":
            raise self._no_split("train_split", self.train_split, splits)
        if self.validation_path:
            splits = self._openers(self.validation_path)
        sets = {}
        if name := self.pick_validation(splits, required=not train or bool(self.validation_path)):
            label = "validation" if name == "train" else name
            sets[label] = self.tasks(splits[name](), f"{label}-")
        for label, path in self.validation_sets.items():
            if label in sets:
                raise UserError(f"The data has a set named {label}. Rename data.validation_sets'.")
            splits = self._openers(path)
            # A set with only one split is used whatever `validation_split` says.
            split = self.pick_validation(splits, required=True) if len(splits) > 1 else None
            sets[label] = self.tasks(splits[split or min(splits)](), f"{label}-")
        return Splits(train, sets)

    def build_test(self) -> Sequence[Task] | None:
        if self.train_split == "test" and not self.validation_path:
            return None
        if "test" not in self._openers(self.validation_path or self.path):
            return None
        # By way of `build`, to which a subclass may have added.
        alone = self.model_copy(update={"validation_split": "test", "validation_sets": {}})
        return alone.build().validation.get("test")

    def with_tables(self, path: str, tables: Mapping[str, Table]) -> Self:
        """These options, reading `tables` by split. `path` names them in the run's config."""
        options = self.model_copy(update={"path": path})
        options._tables = tables
        return options

    def _openers(self, path: str | None) -> dict[str, Callable[[], Table]]:
        """For each split, a function that opens it. Only the splits that are used get opened."""
        if self._tables and path == self.path:
            return {name: partial(self._tables.__getitem__, name) for name in self._tables}
        root, files = self.find_splits(path)
        return {name: partial(self.open, each, root) for name, each in files.items()}

    def locate(self, path: str | None) -> Path:
        if not path:
            raise UserError(f"data={self.plugin} needs data.path: a file, a folder or a Hub id.")
        # Not resolved: a file in the Hub's cache is a link to a blob with no suffix or neighbours.
        if (local := Path(path).expanduser()).is_file():
            return local.parent.resolve() / local.name
        keys = {self.validation_path: "validation_path", self.path: "path"}
        option = f"data.{keys.get(path, 'validation_sets')}"
        folder = locate(
            path, "dataset", [f"{self.subset}/*"] if self.subset else None, option=option
        )
        if self.subset and not (folder := folder / self.subset).exists():
            raise UserError(f"data.subset={self.subset}, but {path} has no such folder.")
        return folder

    def find_splits(self, path: str | None) -> tuple[Path, dict[str, list[Path]]]:
        """The set's folder, and the files of each split."""
        found = self.locate(path)
        return found if found.is_dir() else found.parent, find_tables(found)

    def pick_validation(self, names: Collection[str], required: bool) -> str | None:
        if self.validation_split:
            if self.validation_split not in names:
                raise self._no_split("validation_split", self.validation_split, names)
            return self.validation_split
        if usual := [name for name in VALIDATION_NAMES if name in names]:
            return usual[0]
        # A path with no training rows was given for its test rows.
        if "test" in names and (self.validate_on_test or (required and "train" not in names)):
            return "test"
        if required and len(names) > 1:
            raise UserError(
                f"The data has the splits {', '.join(names)}. "
                "Choose with data.train_split or data.validation_split."
            )
        return next(iter(names)) if required else None

    def open(self, files: list[Path], root: Path) -> Table:
        # If the user named one shard, the others are not required.
        named = (self.path, self.validation_path, *self.validation_sets.values())
        if files[0].name not in {Path(path).name for path in named if path}:
            check_shards(files)
        return read_table(
            files,
            root,
            encoding=self.encoding,
            expected=self.expected_columns(),
            media_root=self._media_root(),
        )

    def tasks(self, table: Table, id_prefix: str = "") -> Sequence[Task]:
        parse = self.row_parser(table)
        id_column = self.id_column(table) if self.ids == "column" else None
        # Only validation sets have a prefix. Nothing is held out of them, so they may lack groups.
        group_column = self.group_by if id_prefix else self._group_column(table)
        prefix = cache(partial(windows_prefix, table))
        asked: set[str] = set()
        blanks = dict.fromkeys(table.columns)  # a row of JSON may leave columns out

        def read(index: int) -> Task:
            stored = table.read(index)
            row = Row(stored.values, stored.origin, stored.folders, stored.pads_mappings, prefix)
            try:
                task_id = row.text(id_column) if id_column else f"{id_prefix}{index}"
                if not task_id:
                    raise BadRowError(f"`{id_column}` is blank. Fill it, or set data.ids=position.")
                task = parse(row, task_id)
                if group_column:
                    if not (group := row.text(group_column)) and not id_prefix:
                        raise BadRowError(f"`{group_column}` is blank, and data.group_by needs it.")
                    task = replace(task, family=group)
            except BadRowError as error:
                raise BadRowError(f"{row.origin}: {error}") from None
            self._check_unread(row, task)
            asked.update(row.asked)
            return replace(task, raw_row={**blanks, **row.values, **task.raw_row})

        return TableTasks(table, read, asked)

    def _check_unread(self, row: Row, task: Task) -> None:
        """A subclass may refuse a row for what is in the columns that its parser left unread."""

    def _media_root(self) -> Path | None:
        return self.media_root.expanduser().resolve() if self.media_root else None

    def _group_column(self, table: Table) -> str | None:
        if self.group_by and not table.has(self.group_by):
            raise UserError(
                f"data.group_by={self.group_by}, but {table.name} has no such column. "
                + did_you_mean(self.group_by, table.columns)
            )
        return self.group_by

    def _no_split(self, option: str, name: str, known: Collection[str]) -> UserError:
        hint = did_you_mean(name, known) if known else "It has only the one to train on."
        return UserError(f"data.{option}={name}, but the data has no such split. {hint}")
