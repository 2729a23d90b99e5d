"""The demo's reading and text functions."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from postbus import InvalidInput
from postbus._tools.demo.files import MAX_BYTES, submissions
from postbus.agents._demo import rules, summary
from postbus.agents._demo.prose import MAX_SENTENCE, parse, words
from tests.support import ROOT

BEES = """\
# Bees

Honey bees live in colonies. The weather was mild. Worker bees gather nectar for the colonies.
Nobody knows why. Nectar becomes honey inside the hive. A café opened nearby. The hive shelters bees in winter.
"""


def read(tmp_path, data, name="text.md"):
    (tmp_path / name).write_bytes(data)
    return submissions([tmp_path / name])[0]


@pytest.mark.parametrize(
    "data",
    [
        BEES.encode("utf-8-sig"),
        BEES.replace("\n", "\r\n").encode(),
        BEES.replace("\n", "\r").encode(),
        BEES.rstrip().encode(),
        BEES.replace("é", "e\u0301").encode(),
        BEES.replace("mild", "\x1b[31mmild\x1b[0m\x07").encode(),
        BEES.replace("Honey", "    Honey").encode(),
        BEES.replace(" ", "\u00a0").encode(),
    ],
    ids=["BOM", "CRLF", "CR", "no last newline", "decomposed", "colour codes", "indented", "no-break spaces"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    assert parse(read(tmp_path, data).text) == parse(BEES)


def test_a_files_name_is_made_printable(tmp_path):
    name = os.fsdecode(b"[bold]a\x1b[2J\nb\xff.md")
    assert Path(read(tmp_path, b"Hello.", name).name).name == "[bold]a b.md"


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "binary or UTF-16"),
        (BEES.encode("utf-16"), "binary or UTF-16"),
        (BEES.encode("cp1252"), "not UTF-8, at line 4"),
        (b"a" * (MAX_BYTES + 1), "limit of 256 KiB"),
    ],
    ids=["binary", "UTF-16", "cp1252", "oversized"],
)
def test_a_file_that_is_no_text_is_refused_by_name(tmp_path, data, error):
    with pytest.raises(InvalidInput, match=f"text.md .*{error}"):
        read(tmp_path, data)


@pytest.mark.parametrize(("name", "error"), [("missing", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, error):
    with pytest.raises(InvalidInput, match=error):
        submissions([tmp_path / name])


def test_the_default_input_is_the_docs():
    pages = {page.name: page.text for page in submissions([])}
    assert next(iter(pages)) == "README.md"
    assert pages["docs/testing.md"] == (ROOT / "docs/testing.md").read_text().removesuffix("\n")


def test_markdown_is_taken_apart():
    page = parse("# A *title*\n\nSee [the `docs`](x.md) ![logo](y.png).\n\n```\ncode\n```\n\n| a |\n|---|\n| b |")
    assert (page.headings, page.sentences, page.listings) == (["A title"], ["See the docs ."], ["code\n", "a", "b"])


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Smith uses v1.2, e.g. at home.", 'He said "no."', "Why?"],
        ["Пчёлы живут в улье.", "Мёд сладкий!"],
        ["蜜蜂は巣に住む。", "蜂蜜は甘い。"],
        ["Keep [bold]this[/bold] and <that>.", "And {these}."],
    ],
)
def test_sentences_are_told_apart(sentences):
    assert parse(" ".join(sentences)).sentences == sentences


def test_a_text_with_no_full_stop_is_clipped():
    assert [len(sentence) for sentence in parse("buzz" * 1000).sentences] == [MAX_SENTENCE]


def test_words_keep_their_vowel_signs():
    assert words("मधुमक्खी शहद, Straße") == ["मधुमक्खी", "शहद", "straße"]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (BEES, "bees"),
        ("That hive, that hive and that queen. Queens, queens!", "queen"),
        ("Die Bienen und die Königin. Die Bienen fliegen.", "bienen"),
        ("蜜蜂住在蜂巢。蜜蜂采花。", "蜜蜂"),
    ],
)
def test_the_first_keyword_is_the_subject(text, first):
    assert summary.keywords(parse(text))[0] == first


def test_a_digest_takes_the_sentences_on_the_subject():
    assert summary.digest(parse(BEES).sentences) == [0, 2, 4, 6]


def test_a_digest_repeats_nothing():
    assert summary.digest(["Bees make honey."] * 5 + ["Wasps sting."]) == [0, 5]


@pytest.mark.parametrize(
    ("text", "kind"),
    [(BEES, "article"), ("One line", "note"), ("", "note"), ("Run:\n```\nmake demo\n```", "reference")],
)
def test_the_path_depends_on_the_content(text, kind):
    assert summary.kind_of(parse(text)) == kind


def test_an_outline_has_the_opening_and_the_headings():
    assert summary.outline(parse("# Make\nTargets. More.\n## demo\n## test")) == "Targets. Sections: Make; demo; test"


@pytest.mark.parametrize(
    ("extract", "objections"),
    [
        ({2: "Bees fly.", 3: "They hum."}, []),
        ({1: "Bees fly.", 3: "They hum."}, ["a sentence refers to one that is left out"]),
        ({1: "Bees need:"}, ["a sentence ends in a colon"]),
        ({0: "a" * 200, 1: "b" * 200}, ["it is over 400 characters"]),
    ],
)
def test_the_reviewers_rules(extract, objections):
    assert rules.objections(extract) == objections


@settings(deadline=None, max_examples=50)
@given(st.lists(st.sampled_from(["It hums.", "Bees need:\n\n", "Buzz " * 90 + ".", "Bees fly.", "?"]), min_size=1))
def test_some_draft_always_passes_review(parts):
    sentences = parse(" ".join(parts)).sentences
    assert summary.digest(sentences, lambda picked: not rules.objections({n: sentences[n] for n in picked}))
