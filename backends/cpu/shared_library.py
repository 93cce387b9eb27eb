"""What differs between operating systems when a kernel becomes a shared library."""

import os
from collections.abc import Sequence
from typing import NamedTuple

# Windows grows a stack only when the page just below it is touched, so a function with a larger frame first calls a
# routine that touches each page in turn. The C runtime has that routine, but kernels link against nothing.
_STACK_PROBES = {
    "x86_64": """
        ___chkstk_ms:  xor %r11d, %r11d
                    1: sub $4096, %r11
                       cmpb $0, (%rsp,%r11)
                       mov %r11, %r10
                       add %rax, %r10
                       jg 1b
                       ret""",
    "aarch64": """
        __chkstk:  mov x16, xzr
                1: sub x16, x16, #4096
                   ldrb wzr, [sp, x16]
                   cmn x16, x15, lsl #4
                   b.gt 1b
                   ret""",
}
# The default stack size of a thread, which is what the threads of C++ libraries get. Linux gives 8 MB.
_STACK_BYTES = {"darwin": 512 << 10, "win32": 1 << 20}


class System(NamedTuple):
    """An operating system and a processor architecture to build for."""

    platform: str  # As in `sys.platform`. All but darwin and win32 are taken to be like Linux.
    machine: str  # As clang spells it: x86_64 or aarch64.

    @property
    def flags(self) -> tuple[str, ...]:
        suffix = {"win32": "windows-gnu", "darwin": "apple-macos11"}.get(self.platform, "linux-gnu")
        return (
            *[f"--target={self.machine}-{suffix}"] * (self.machine in ("x86_64", "aarch64")),
            *["-fPIC"] * (self.platform != "win32"),
            # Where it finds GCC installed, clang would leave atomics to GCC's runtime library.
            *["-mno-outline-atomics"] * (self.machine == "aarch64"),
        )

    @property
    def runtime(self) -> str:
        """C to append to a kernel's text, which defines the routines that compiled code expects on this system."""
        lines = (".text", ".p2align 4", *_STACK_PROBES[self.machine].splitlines()) if self.platform == "win32" else ()
        return '\n__asm__("{}");\n'.format("\\n".join(line.strip() for line in lines)) if lines else ""

    @property
    def most_stack_bytes(self) -> int | None:
        """The most stack that a kernel may use, or None for no limit. The rest is for Python and its callers."""
        return _STACK_BYTES[self.platform] * 3 // 4 if self.platform in _STACK_BYTES else None

    def link_command(self, compiled: str, library: str, exports: Sequence[str]) -> list[str]:
        """The arguments with which zig links the object file into a library. An undefined name is an error."""
        if self.platform == "win32":
            exported = [f"/export:{name}" for name in exports]
            return ["lld-link", "/dll", "/noentry", "/nodefaultlib", *exported, compiled, f"/out:{library}"]
        if self.platform != "darwin":
            return ["ld.lld", "-shared", "--no-undefined", compiled, "-o", library]
        # Left to itself, zig builds its runtime libraries first, in the user's home, and asks for the newest macOS.
        folder = os.path.dirname(library)
        bare = ("-fno-compiler-rt", "-fno-ubsan-rt", "--cache-dir", folder, "--global-cache-dir", folder)
        return [
            "build-lib",
            "-dynamic",
            "-target",
            f"{self.machine}-macos.11.0",
            *bare,
            compiled,
            f"-femit-bin={library}",
        ]
