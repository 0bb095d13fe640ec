"""Compares the public C interface with the recorded one, or records it.

LIBRARIES is the folder of the shared libraries. abidiff needs debug information, which they lack,
and would see private types in it. So it is shown a stand-in, with a variable for each exported
function, of that function's type, and an enum of the headers' limits.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tests/interface.abi"
# What would make the record differ between machines, or with every moved line.
LEFT_OUT = ["architecture", "corpus-path", "comp-dir-path", "elf-needed", "show-locs"]


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=folder, text=True)


def describe(libraries: Path, headers: Path, work: Path) -> str:
    """The interface, as abidw's XML."""
    lines = ["#include <hexpert/generate.h>"]
    for library in ("kernels", "engine"):
        symbols = output_of("nm", "-D", "--defined-only", libraries / f"libhexpert_{library}.so")
        for name in re.findall(r"(\w+)@@HEXPERT_\d+$", symbols, re.MULTILINE):
            lines.append(f"__typeof__({name}) *{library}_{name};")
    macros = output_of("cc", "-E", "-dM", "-I", headers, headers / "hexpert/generate.h")
    limits = sorted(re.findall(r"#define (HX_\w+) \d", macros))
    lines.append(f"enum limits {{ {', '.join(f'limit_{name} = {name}' for name in limits)} }} all;")
    (work / "interface.c").write_text("\n".join(lines))
    output_of("cc", "-g", "-shared", "-fPIC", "-I", headers, "interface.c", folder=work)
    flags = [f"--no-{part}" for part in LEFT_OUT]
    return output_of("abidw", *flags, "--type-id-style", "hash", "a.out", folder=work)


def by_name(parent: Element, path: str) -> dict[str, Element]:
    return {element.attrib["name"]: element for element in parent.findall(path)}


def bits_of(corpus: Element, typed: Element) -> int:
    while "size-in-bits" not in typed.attrib:
        target = typed.get("type-id") or typed[0].attrib["type-id"]  # a member's, or an enum's
        typed = corpus.findall(f".//*[@id='{target}']")[0]
    return int(typed.attrib["size-in-bits"])


def drop_new_fields(corpus: Element, struct: Element, old_bits: int) -> list[str]:
    """Cuts a struct back to its old size, if the new fields fill exactly what was added.

    A caller's padding holds anything, so neither a newer nor an older library could tell a field
    there from a value that was set."""
    members = struct.findall("data-member")
    added = [m for m in members if int(m.attrib["layout-offset-in-bits"]) >= old_bits]
    if old_bits + sum(bits_of(corpus, member) for member in added) != bits_of(corpus, struct):
        return []
    for member in added:
        struct.remove(member)
    struct.set("size-in-bits", str(old_bits))
    return [f"{struct.attrib['name']}.{member[0].attrib['name']}" for member in added]


def drop_new_values(enum: Element, old: Element) -> list[str]:
    dropped = []
    old_values = by_name(old, "enumerator")
    for name, value in by_name(enum, "enumerator").items():
        if name not in old_values:
            enum.remove(value)
            dropped.append(name)
        elif name.startswith("limit_HX_MAX_"):
            was = old_values[name].attrib["value"]
            if int(value.attrib["value"]) > int(was):
                value.set("value", was)
                dropped.append(name)
    return dropped


def drop_growth(new: Element, old: Element) -> list[str]:
    """Undoes the changes that the headers allow, and names them. A suppression would not do:
    abidiff would then forgive all changes to a struct that grew."""
    grown = sorted(by_name(new, "*/elf-symbol").keys() - by_name(old, "*/elf-symbol").keys())
    structs, enums = by_name(old, "*/class-decl"), by_name(old, "*/enum-decl")
    for name, struct in by_name(new, "*/class-decl").items():
        if name in structs and struct.find("data-member[1]/var-decl[@name='size']") is not None:
            grown += drop_new_fields(new, struct, bits_of(old, structs[name]))
    for name, enum in by_name(new, "*/enum-decl").items():
        if name in enums:
            grown += drop_new_values(enum, enums[name])
    return grown


def check(description: str, work: Path) -> int:
    corpus = ElementTree.fromstring(description)
    grown = drop_growth(corpus, ElementTree.parse(RECORD).getroot())
    # libabigail knows its XML by the single quotes.
    (work / "new.abi").write_text(ElementTree.tostring(corpus, "unicode").replace('"', "'"))
    flags = ["--harmless", "--no-added-syms", "--no-default-suppression"]
    if subprocess.call(["abidiff", *flags, RECORD, work / "new.abi"]) != 0:
        print("This breaks the interface; docs/c-api.md says how it may change.")
        return 1
    if grown:
        print(f"New, and unguarded until `make record-interface`: {', '.join(grown)}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["check", "record"])
    parser.add_argument("libraries", type=Path)
    parser.add_argument("headers", type=Path, nargs="?", default=ROOT / "include")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        description = describe(arguments.libraries, arguments.headers.resolve(), Path(folder))
        if arguments.action == "check":
            return check(description, Path(folder))
    RECORD.write_text(description)
    return 0


if __name__ == "__main__":
    sys.exit(main())
