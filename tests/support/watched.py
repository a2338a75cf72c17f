"""`omni-rl`, with a record in $OMNI_RL_TEST_RECORD of what Python's audit events show it to do."""

import json
import os
import sys

RECORD = "OMNI_RL_TEST_RECORD"
_WATCHED = ("open", "os.", "shutil.", "glob.", "pathlib.", "subprocess.", "socket.", "pickle.")

if __name__ == "__main__":
    record = os.open(os.environ[RECORD], os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(event, arguments):
        if event.startswith((*_WATCHED, "compile")):
            # Source code that is compiled is long, and a file's was not written by a model.
            shown = [] if event == "compile" and str(arguments[1]).endswith(".py") else arguments
            os.write(
                record, f"{json.dumps([event, *shown], default=str, skipkeys=True)}\n".encode()
            )

    sys.addaudithook(note)
    from omni_rl.cli.main import main

    sys.exit(main())
