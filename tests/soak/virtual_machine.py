"""Runs `cgroups_2.py` under qemu, on a distribution's kernel and with this machine's files.

It needs qemu-system-x86, busybox-static and a kernel with its modules: an installed one, or a
package that `dpkg -x` has unpacked into $KERNEL_ROOT. The machine has no network.
"""

import json
import lzma
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODULES = "virtio_pci 9pnet_virtio 9p tun veth tcp_diag lzo-rle zram"
INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir /new
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 root /new
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sys /new/sys
/busybox mount -t cgroup2 -o nsdelegate cgroup /new/sys/fs/cgroup
/busybox mount -t devtmpfs dev /new/dev
/busybox mkdir /new/dev/shm
for place in tmp run dev/shm; do /busybox mount -t tmpfs tmpfs /new/$place; done
echo 512M > /new/sys/block/zram0/disksize
/busybox mkswap /new/dev/zram0
/busybox swapon /new/dev/zram0
export PATH=/usr/bin:/bin PYTHONPATH={root}
exec /busybox switch_root /new {python} -m tests.soak.cgroups_2
"""


def soak(directory, options):
    top = Path(os.environ.get("KERNEL_ROOT", "/"))
    qemu, busybox = shutil.which("qemu-system-x86_64"), shutil.which("busybox")
    if not (qemu and busybox and (kernels := sorted(top.glob("boot/vmlinuz-*")))):
        print(f"skipped. {__doc__}")
        return {"skipped": 1}, []
    modules = top / "lib/modules" / kernels[-1].name.removeprefix("vmlinuz-")
    (start := directory / "start").mkdir()
    shutil.copy(busybox, start / "busybox")
    loaded = []
    for name in MODULES.split():
        _add(name, modules, start, loaded)
    script = INIT.format(modules=" ".join(loaded), root=ROOT, python=sys.executable)
    (start / "init").write_text(script)
    (start / "init").chmod(0o755)
    with (directory / "initrd").open("wb") as archive:
        names = "\n".join(path.name for path in start.iterdir()).encode()
        command = [busybox, "cpio", "-o", "-H", "newc"]
        subprocess.run(command, input=names, stdout=archive, cwd=start, check=True)

    files = "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"
    command = [qemu, "-m", "1G", "-nographic", "-no-reboot", "-nic", "none", "-cpu", "max"]
    command += ["-kernel", kernels[-1], "-initrd", directory / "initrd", "-virtfs", files]
    command += ["-icount", "shift=0"]  # its clock follows its work, so the box's timeouts hold
    command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
    with (directory / "console").open("w") as console:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=console, timeout=1800, check=True)
    said = (directory / "console").read_text(errors="replace")
    if found := re.search(r"RESULT (.*)", said):
        return json.loads(found[1])
    return {}, [said[-6000:]]


def _add(name, modules, start, loaded):
    """Copy a module after those that it needs. One that is not found is built in."""
    for path in modules.rglob(f"{re.sub('[-_]', '[-_]', name)}.ko*") if name not in loaded else ():
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        for needed in filter(None, re.search(rb"\0depends=([^\0]*)", content)[1].split(b",")):
            _add(needed.decode(), modules, start, loaded)
        (start / f"{name}.ko").write_bytes(content)
        loaded.append(name)
