"""A data plugin of text questions."""

from omni_rl import DataOptions, Message, Splits, Task


class SumsOptions(DataOptions):
    def build(self):
        pairs = [(2, 3), (4, 4), (7, 1), (5, 6), (3, 9), (8, 8)]
        return Splits(
            [
                Task(f"{a}+{b}", (Message("user", (f"What is {a} + {b}?",)),), answer=str(a + b))
                for a, b in pairs
            ]
        )
