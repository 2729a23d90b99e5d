"""Takes Markdown or plain text apart into headings, sentences and words."""

import re
import unicodedata
from dataclasses import dataclass, field
from itertools import groupby

from markdown_it import MarkdownIt
from markdown_it.token import Token

MAX_SENTENCE = 300  # characters

# Plain text is often indented, which would otherwise make it code.
_MARKDOWN = MarkdownIt("commonmark").enable("table").disable("code")
_SENTENCE_END = re.compile(
    r"(?<=[.!?…।؟])(?<!\b[A-Z]\.)(?<!\b\w\.\w\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)\s+"
    r"|(?<=[.!?][\"'”»)])\s+|(?<=[。\uff01\uff1f])(?![」』”])\s*"
)
# Chinese and Japanese have no spaces. Pairs of ideographs, and strings of katakana, stand in for words.
_IDEOGRAPHS = "\u4e00-\u9fff"
_KATAKANA = "\u30a0-\u30ff"
_WORD = re.compile(f"(?=([{_IDEOGRAPHS}]{{2}}))|([{_KATAKANA}]+)|([^\u3040-\u30ff{_IDEOGRAPHS}]+)")
# Colour codes, control characters but newline and tab, changes of writing direction, and a name's invalid bytes.
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)


@dataclass
class Page:
    headings: list[str] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    listings: list[str] = field(default_factory=list)  # code blocks, HTML blocks and table cells


def parse(text: str) -> Page:
    page = Page()
    opened = ""
    for token in _MARKDOWN.parse(text):
        if token.type in ("fence", "html_block"):
            page.listings.append(token.content)
        elif token.type == "inline" and (plain := " ".join(_plain(token).split())):
            if opened == "heading_open":
                page.headings.append(clipped(plain))
            elif opened == "paragraph_open":
                page.sentences += [clipped(part) for part in _SENTENCE_END.split(plain) if part]
            else:
                page.listings.append(plain)
        opened = token.type
    return page


def words(text: str) -> list[str]:
    spans = ("".join(span) for is_word, span in groupby(text.lower(), _is_word_character) if is_word)
    return ["".join(match) for span in spans for match in _WORD.findall(span)]


def clipped(text: str, limit: int = MAX_SENTENCE) -> str:
    return text if len(text) <= limit else text[: limit - 3].rstrip() + "..."


def printable(text: str) -> str:
    return unicodedata.normalize("NFC", _UNPRINTABLE.sub("", text).replace("\u00a0", " "))


def _plain(inline: Token) -> str:
    parts = (child for child in inline.children or () if child.type != "image")
    return "".join(" " if child.type.endswith("break") else child.content for child in parts)


def _is_word_character(character: str) -> bool:
    # Unlike \w, this takes the vowel signs of Indic scripts.
    return character == "_" or unicodedata.category(character)[0] in "LMN"
