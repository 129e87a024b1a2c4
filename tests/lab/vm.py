"""A machine emulated by qemu: slow, but with a kernel of its own and so with real cgroup v2."""

import hashlib
import platform
import shutil
from pathlib import Path

from tests.lab import debian
from tests.lab.container import host_paths
from tests.lab.host import LAB, Unavailable, built_once, call, require_programs, wait_until
from tests.lab.machine import Machine

# In the order in which they depend on each other.
MODULES = "crc16 crc32c_generic mbcache jbd2 ext4 virtio_blk netfs 9pnet 9pnet_virtio 9p"

# The share is not cached: 9p would hold writes back for 30 s, and write appended lines twice.
INIT = f"""#!/busybox sh
for module in {MODULES}; do /busybox insmod /$module.ko; done
/busybox mkdir -p /dev /disk
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mount -t ext4 /dev/vda /disk
/busybox mkdir -p /disk$SHARE
/busybox mount -t 9p -o trans=virtio,cache=none,msize=512000 share /disk$SHARE
exec /busybox switch_root /disk /bin/bash $SHARE/vm_guest.sh
"""

# Runs in /boot of a throw-away layer over trixie's root: its kernel serves every suite.
MAKE_BOOT_FILES = f"""
cd /boot
apt-get -qq update
apt-get -qq download busybox-static $(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends://p')
for package in *.deb; do dpkg-deb --extract $package unpacked; done
cp unpacked/boot/vmlinuz-* vmlinuz
cp unpacked/usr/bin/busybox initramfs.d
cd initramfs.d
for module in {MODULES}; do
    ./busybox xzcat $(find ../unpacked -name $module.ko.xz) </dev/null >$module.ko
done
find . | ./busybox cpio -o -H newc >../initramfs
"""


class VirtualMachine(Machine):
    patience = 900.0

    def __init__(self, suite: str) -> None:
        files = image(suite)
        super().__init__()
        self._boot(["bash", LAB / "vm_host.sh", self.state, files, *host_paths()])

    def _handshake(self) -> None:
        """The serial line drops what is sent before the guest listens."""
        listening = self.share / "listening"
        wait_until(lambda: listening.exists() or not self.running, self.patience, "qemu to boot")
        super()._handshake()


def image(suite: str) -> Path:
    """The folder with the guest's kernel, initramfs and disk."""
    if platform.machine() != "x86_64":
        raise Unavailable("an x86-64 host, whose Python the virtual machine can run")
    require_programs({"qemu-system-x86_64": "qemu-system-x86", "mkfs.ext4": "e2fsprogs"})
    root = debian.root(suite)
    recipe = hashlib.sha256(f"{root.name}{INIT}{MAKE_BOOT_FILES}".encode()).hexdigest()[:8]
    return built_once(f"vm-{recipe}", lambda folder: _build(root, folder))


def _build(root: Path, folder: Path) -> None:
    layer = folder / "layer"
    boot = layer / "upper/boot"
    (boot / "initramfs.d").mkdir(parents=True)
    (boot / "initramfs.d/init").write_text(INIT)
    (boot / "initramfs.d/init").chmod(0o755)
    debian.shell_in(debian.root("trixie"), MAKE_BOOT_FILES, layer)
    for name in ("vmlinuz", "initramfs"):
        (boot / name).rename(folder / name)
    shutil.rmtree(layer)
    call("mkfs.ext4", "-q", "-O", "^has_journal", "-d", root, folder / "disk", "3G")
