import os
import tempfile
from pathlib import Path

from carlos.base.disk import space_taken

NOBODY = 65534


def test_files_in_an_unreadable_directory_are_counted():
    if (child := os.fork()) == 0:
        try:
            if os.geteuid() == 0:  # root could read it
                os.setuid(NOBODY)
            with tempfile.TemporaryDirectory() as directory:
                (hidden := Path(directory, "hidden")).mkdir()
                (hidden / "file").write_bytes(os.urandom(2**20))
                hidden.chmod(0o300)
                megabytes = space_taken([Path(directory)]) // 2**20
            os._exit(megabytes)
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
