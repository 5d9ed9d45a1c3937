"""A snapshot counts as saved only once the store has it."""

import shutil

FILES = 2000
WRITE = f"cd $CARLOS_DATA_DIR; mkdir many; head -c {FILES}k /dev/urandom | split -b 1k -a 4 - many/"
CHECKSUM = ("run", "--", "sh", "-c", "cd $CARLOS_DATA_DIR; ls many | wc -l; cat many/* | cksum")


def test_many_small_files_are_saved_by_the_stop_that_finds_the_store(start_box, tmp_path):
    store = tmp_path / "store"
    box = start_box("15m", "--store", store)
    box.deploy()
    store.rename(tmp_path / "away")
    box.cli("run", "--", "sh", "-c", WRITE)
    written = box.cli(*CHECKSUM)
    assert written.split()[0] == str(FILES)
    assert (box.stop(), "saved snapshot" in box.log) == (1, False)

    (tmp_path / "away").rename(store)
    box = start_box("15m", "--store", store)
    assert (box.stop(), "saved snapshot" in box.log) == (0, True)

    key = shutil.copy(box.data / "box/secret.key", tmp_path)
    box.data.rename(tmp_path / "lost")
    box = start_box("15m", "--store", store, "--recover", "--key", key)
    assert box.cli(*CHECKSUM) == written
