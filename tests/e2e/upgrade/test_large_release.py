"""Today's limit on entries does not apply to a release that the released version accepted."""

import io
import shutil
import sys
import tarfile

from carlos.model.names import MAX_RELEASE_ENTRIES
from tests.support.released import released_command


def large_release():
    procfile = f"web: {sys.executable} -m http.server --bind 127.0.0.1 $PORT".encode()
    member, folder = tarfile.TarInfo("Procfile"), tarfile.TarInfo("folder")
    member.size, folder.type, folder.mode = len(procfile), tarfile.DIRTYPE, 0o755
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        tar.addfile(member, io.BytesIO(procfile))
        tar.fileobj.write(folder.tobuf() * MAX_RELEASE_ENTRIES)
    return archive.getvalue()


def test_it_is_built_again_after_a_recovery(start_box, tmp_path):
    store, release = tmp_path / "store", large_release()
    old = start_box("15m", "--store", store, command=released_command())
    old.call("POST", "/apps/app/deploy", content=release)
    assert (old.get().status, old.stop()) == (200, 0)
    key = shutil.copy(tmp_path / "data/box/secret.key", tmp_path)
    (tmp_path / "data").rename(tmp_path / "lost")

    box = start_box("15m", "--store", store, "--recover", "--key", key)
    box.cli("restart")
    assert box.get().status == 200
    refused = box.api.post("/apps/other/deploy", content=release)
    assert (refused.status_code, "over 100,000 files" in refused.text) == (413, True)
