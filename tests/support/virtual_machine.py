"""Runs a Python module under qemu, on a distribution's kernel and with this machine's files.

It needs qemu-system-x86, busybox-static and a kernel with its modules: an installed one, or a
package that `dpkg -x` has unpacked into $KERNEL_ROOT. The machine has no network.
"""

import lzma
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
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
/busybox ip link set lo up
echo +cpu +memory +pids > /new/sys/fs/cgroup/cgroup.subtree_control
export PATH={root}/.tools/bin:/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH={root} HOME=/tmp
exec /busybox switch_root /new /bin/sh -c '{command}; echo "ENDED $?"; sleep 1'
"""


class Missing(Exception):
    pass


def run(directory, module, *, memory, timeout):
    """Returns whether the module ended well, and what the machine printed."""
    top = Path(os.environ.get("KERNEL_ROOT", "/"))
    qemu, busybox = shutil.which("qemu-system-x86_64"), shutil.which("busybox")
    if not (qemu and busybox and (kernels := sorted(top.glob("boot/vmlinuz-*")))):
        raise Missing(__doc__)
    modules = top / "lib/modules" / kernels[-1].name.removeprefix("vmlinuz-")
    (start := directory / "start").mkdir()
    shutil.copy(busybox, start / "busybox")
    loaded = []
    for name in MODULES.split():
        _add(name, modules, start, loaded)
    script = INIT.format(
        modules=" ".join(loaded), root=ROOT, command=f"{sys.executable} -m {module}"
    )
    (start / "init").write_text(script)
    (start / "init").chmod(0o755)
    with (directory / "initrd").open("wb") as archive:
        names = "\n".join(path.name for path in start.iterdir()).encode()
        command = [busybox, "cpio", "-o", "-H", "newc"]
        subprocess.run(command, input=names, stdout=archive, cwd=start, check=True)

    files = "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"
    command = [qemu, "-m", memory, "-nographic", "-no-reboot", "-nic", "none", "-cpu", "max"]
    command += ["-kernel", kernels[-1], "-initrd", directory / "initrd", "-virtfs", files]
    command += ["-icount", "shift=0"]  # its clock follows its work, so the box's timeouts hold
    command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
    with (directory / "console").open("w") as console, suppress(subprocess.SubprocessError):
        subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=console, timeout=timeout, check=True
        )
    said = (directory / "console").read_text(errors="replace")
    return "ENDED 0" in said, said


def _add(name, modules, start, loaded):
    """Copy a module after those that it needs. One that is not found is built in."""
    for path in modules.rglob(f"{re.sub('[-_]', '[-_]', name)}.ko*") if name not in loaded else ():
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        for needed in filter(None, re.search(rb"\0depends=([^\0]*)", content)[1].split(b",")):
            _add(needed.decode(), modules, start, loaded)
        (start / f"{name}.ko").write_bytes(content)
        loaded.append(name)
