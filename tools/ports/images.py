"""Lays out a linked library in memory as its system's loader would. A kernel has no imports and no relocations."""

import ctypes
import struct
from typing import NamedTuple


class Image(NamedTuple):
    """A library as it lies in memory, and the offset of each function that it exports."""

    segments: list[tuple[int, bytes]]  # Each with its offset from the start.
    exports: dict[str, int]


class Section(NamedTuple):
    address: int
    content: bytes


def image(platform: str, library: bytes) -> Image:
    return {"linux": _elf, "darwin": _mach_o, "win32": _pe}[platform](library)


def _name(table: bytes, start: int) -> str:
    return ctypes.string_at(table[start:]).decode()


def elf_sections(elf: bytes) -> dict[str, Section]:
    (start,), (size, count, names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I12xQQQ", elf, start + k * size) for k in range(count)]
    strings = elf[headers[names][2] :]
    return {_name(strings, name): Section(address, elf[at : at + length]) for name, address, at, length in headers}


def _elf(library: bytes) -> Image:
    sections = elf_sections(library)
    assert not any(name.startswith(".rel") and name != ".relro_padding" for name in sections), "it has relocations"
    symbols = struct.iter_unpack("<I4xQ8x", sections[".dynsym"].content)
    exports = {_name(sections[".dynstr"].content, name): value for name, value in symbols}
    return Image([section for name, section in sections.items() if name.startswith((".text", ".rodata"))], exports)


def _mach_o(library: bytes) -> Image:
    segment, symbol_table, loader_information, signature = 0x19, 0x2, 0x8000_0022, 0x1D
    processor, kind, count = struct.unpack_from("<4xI4xII", library)
    assert kind == 6, "it is not a dylib"
    found, at, commands = Image([], {}), 32, set()
    for _ in range(count):
        command, size = struct.unpack_from("<II", library, at)
        commands.add(command)
        if command == segment:
            address, start, length = struct.unpack_from("<Q8xQQ", library, at + 24)
            found.segments.append((address, library[start : start + length]))
        elif command == symbol_table:
            start, symbols, strings = struct.unpack_from("<3I", library, at + 8)
            for name, flags, value in struct.iter_unpack("<IB3xQ", library[start : start + 16 * symbols]):
                if flags == 0xF:  # Defined here, and external.
                    found.exports[_name(library, strings + name).removeprefix("_")] = value
                assert flags != 1 or _name(library, strings + name) == "dyld_stub_binder", "it has imports"
        elif command == loader_information:
            assert not struct.unpack_from("<I", library, at + 12)[0], "it has relocations"
        at += size
    assert signature in commands or processor != 0x0100_000C, "an Arm Mac loads only signed code"
    return found


def _pe(library: bytes) -> Image:
    (header,) = struct.unpack_from("<I", library, 0x3C)
    count, optional_size, flags = struct.unpack_from("<6xH12xHH", library, header)
    assert flags & 0x2001 == 0x2000, "it is not a DLL that can load at any address"
    exported, imported, relocated = struct.unpack_from("<I4xI28xI", library, header + 24 + 112)
    assert not (imported or relocated), "it has imports or relocations"
    flat = bytearray(struct.unpack_from("<I", library, header + 24 + 56)[0])
    for k in range(count):
        address, length, start = struct.unpack_from("<12x3I", library, header + 24 + optional_size + 40 * k)
        flat[address : address + length] = library[start : start + length]
    names, addresses_at, names_at, ordinals_at = struct.unpack_from("<4I", flat, exported + 24)
    exports = {}
    for k in range(names):
        (name,), (ordinal,) = (
            struct.unpack_from("<I", flat, names_at + 4 * k),
            struct.unpack_from("<H", flat, ordinals_at + 2 * k),
        )
        exports[_name(bytes(flat), name)] = struct.unpack_from("<I", flat, addresses_at + 4 * ordinal)[0]
    return Image([(0, bytes(flat))], exports)
