"""A header's public declarations and their `///` comments, as Markdown.

Declarations share a comment up to the next blank line. One at a namespace's level that has no
comment is an error.
"""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_cpp
from mkdocs.exceptions import PluginError
from tree_sitter import Language, Node, Parser

INCLUDE = Path(__file__).parents[2] / "include"
MACROS = "FUSEJIT_API=", "FUSEJIT_DEVICE=", "FUSEJIT_CONSTANT=static constexpr"
RECORDS = "class_specifier", "struct_specifier", "enum_specifier"
WIDTH = 84


@dataclass
class Entry:
    comment: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def expanded(header: Path) -> bytes:
    """With its macros expanded. Of what it includes, only the table of activations is read."""
    text = re.sub(r"(?s)/// @cond.*?/// @endcond", "", header.read_text())
    text = re.sub(r"(?m)^#(include|pragma) .*", "", text)
    text = re.sub(r"(?m)^(///.*\n)#define (\w+) (\(.*\))$", r"\1MACRO \2 = \3;", text)
    text = re.sub(r"(?m)^(///.*\n)+(?=#define)", "", text)
    table = re.search(r"#define (.*\\\n)*.*\n", (INCLUDE / "fusejit/activation.hpp").read_text())
    assert table
    command = ["cpp", "-C", "-nostdinc", "-w", *(f"-D{macro}" for macro in MACROS)]
    output = subprocess.check_output(command, input=(table[0] + text).encode())
    return re.sub(rb"(?m)^# \d.*", b"", output)


def record_in(node: Node) -> Node | None:
    """The class, struct or enum that a declaration defines."""
    for each in node, *node.named_children:
        if each.type in RECORDS and each.child_by_field_name("body"):
            return each
    return None


def entries_in(body: Node, is_public: bool = True) -> list[Entry]:
    entries, last_line = [Entry()], -1
    for node in body.named_children:
        text, latest = text_of(node), entries[-1]
        if node.type == "access_specifier":
            is_public = text == "public"
        elif not is_public or re.fullmatch(r"(struct|class) \w+;?", text):
            pass
        elif text.startswith("///<"):  # It is about the one declaration before it.
            if len(latest.nodes) > 1:
                entries.append(latest := Entry(nodes=[latest.nodes.pop()]))
            latest.comment.append(text[5:])
            entries.append(Entry())
        elif node.type != "comment" or text.startswith("///"):
            if node.start_point.row > last_line + 1 or (node.type == "comment" and latest.nodes):
                entries.append(latest := Entry())
            if node.type == "comment":
                latest.comment.append(text[4:])
            else:
                latest.nodes.append(node)
        last_line = node.end_point.row
    return [each for each in entries if each.comment or each.nodes]


def signature_of(node: Node) -> str:
    """Without bodies and initialisers, and with a line for each parameter if it is long."""
    inner = node
    while inner.type in ("template_declaration", "friend_declaration"):
        inner = inner.named_children[-1]
    parts = (record_in(node) or inner).children
    hidden = (
        "compound_statement",
        "field_initializer_list",
        "field_declaration_list",
        "enumerator_list",
    )
    end = next((it.start_byte for it in parts if it.type in hidden), node.end_byte)
    text = " ".join((node.text or b"")[: end - node.start_byte].decode().split())
    text = re.sub(r"^MACRO (\w+) =", r"#define \1", text).replace("( ", "(").rstrip(";")
    template = re.match(r"template <.*?> (requires ?(\(.*?\)(?= \w)|\S+) )?", text)
    if template:
        text = text[template.end() :]
    function = re.fullmatch(r"(.*?(?:\w|\(\)))\(([^)].*)\)( const)?", text)
    if len(text) > WIDTH and function:
        parameters = re.sub(r", (?![^<]*>)", ",\n    ", function[2])
        text = f"{function[1]}(\n    {parameters}){function[3] or ''}"
    return f"{template[0].strip()}\n{text}" if template else text


def name_of(node: Node) -> str:
    if record := record_in(node):
        return text_of(record.named_children[0])
    last = signature_of(node).split("\n    ")[0].splitlines()[-1]
    found = re.search(r"#define (\w+)|\(\*(\w+)\)|(operator\W+?|\w+)(?:\(| =|$)", last)
    assert found
    return found[found.lastindex or 0]


def prose_of(comment: list[str]) -> str:
    text = "\n".join(line for line in comment if line not in ("@file", "@{", "@}"))
    text = re.sub(r"(?m)^@name ", "## ", text).replace("@code", "```cpp").replace("@endcode", "```")
    text = re.sub(r"(?m)^@tparam (\w+) ", r"- `\1`: ", text)
    text = re.sub(r"(?<![`#])#(\w+)", r"`\1`", text)
    # Outside code, a template's arguments would be read as an HTML tag.
    return re.sub(
        r"(?m)```[^`]*```|`[^`]*`|^    .*|(<)", lambda it: "&lt;" if it[1] else it[0], text
    )


def shown(entry: Entry) -> str:
    code = "\n".join(signature_of(node) for node in entry.nodes)
    text = f"```cpp\n{code}\n```\n\n{prose_of(entry.comment)}\n\n"
    if not (record := record_in(entry.nodes[0])):
        return text
    body = record.child_by_field_name("body")
    assert body
    rows = methods = ""
    for member in entries_in(body, is_public=record.type != "class_specifier"):
        names = [signature_of(node) for node in member.nodes]
        if any(map(record_in, member.nodes)) or any(
            re.match(r"template|[^=]*\(", it) for it in names
        ):
            methods += shown(member)
        else:
            about = prose_of(member.comment).replace("\n", " ")
            rows += f"| {'<br>'.join(f'`{it}`' for it in names)} | {about} |\n"
    return text + (rows and f"| Member | Meaning |\n| --- | --- |\n{rows}\n") + methods


def markdown_of(body: Node, header: Path) -> Iterator[str]:
    for entry in entries_in(body):
        inside = entry.nodes and entry.nodes[-1].child_by_field_name("body")
        if inside and entry.nodes[-1].type == "namespace_definition":
            yield prose_of(entry.comment) + "\n\n"
            yield from markdown_of(inside, header)
        elif not entry.nodes:
            yield prose_of(entry.comment) + "\n\n"
        else:
            names = [*dict.fromkeys(map(name_of, entry.nodes))]
            if not entry.comment:
                raise PluginError(f"{names[0]} in {header.name} is public, and has no comment")
            title = ", ".join(f"`{name}`" for name in names[:3]) + " and others" * (len(names) > 3)
            yield f"### {title}\n\n{shown(entry)}"


def entries_of_header(header: Path) -> str:
    tree = Parser(Language(tree_sitter_cpp.language())).parse(expanded(header))
    return "".join(markdown_of(tree.root_node, header))
