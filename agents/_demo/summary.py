"""Picks a page's keywords, and the sentences that best stand for it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from postbus.agents._demo.prose import Page, clipped, words

Kind: TypeAlias = Literal["article", "reference", "note"]

DIGEST_SENTENCES = 4
KEYWORDS = 6

# Words of under four letters are dropped in any alphabet, which covers most filler in other languages.
_FILLER = frozenset(
    words("""
    about above after again against also always among another anything around away back because been before being
    below between both cannot could does doesn doing done down during each either else even ever every first from
    gets give gives goes have having here however http https into itself just last less like made make makes many
    might more most much must need needs neither never next none nothing once only other others over same says shall
    should since some something still such take takes than that their them then there these they this those though
    through under unless until upon used uses using very well were what when where whether which while whose will
    with within without would your
    """)
)


def kind_of(page: Page) -> Kind:
    """A reference is mostly tables and code. A note has too few sentences to choose from."""
    if sum(map(len, page.listings)) > 1.5 * sum(map(len, page.sentences)):
        return "reference"
    return "article" if len(set(page.sentences)) > DIGEST_SENTENCES else "note"


def keywords(page: Page) -> list[str]:
    """The most frequent terms. A term in a heading counts double, and one in a table or in code a third."""
    scores: Counter[str] = Counter()
    for weight, texts in ((6, page.headings), (3, page.sentences), (1, page.listings)):
        for term in _terms(" ".join(texts)):
            scores[term] += weight
    for term in list(scores):
        if term.endswith("s") and term[:-1] in scores:
            scores[term[:-1]] += scores.pop(term)
    return [term for term, _ in scores.most_common(KEYWORDS)]


def digest(sentences: Sequence[str], is_allowed: Callable[[list[int]], bool] = lambda _: True) -> list[int]:
    """The positions of the best sentences, in order, among the choices that `is_allowed`.

    A sentence scores by how frequent its terms are in the whole text, and early ones get a bonus. Each
    pick devalues its terms, so that the next covers something else.
    """
    terms = [list(dict.fromkeys(_terms(sentence))) for sentence in sentences]
    weights = {term: math.log1p(count) for term, count in Counter(t for some in terms for t in some).items()}

    def score(position: int) -> float:
        density = sum(weights[term] for term in terms[position]) / math.sqrt(len(terms[position]) + 4)
        return density * (1 + 1 / (position + 1))

    picked: list[int] = []
    while len(picked) < DIGEST_SENTENCES:
        taken = {sentences[position] for position in picked}
        ranked = sorted((n for n, sentence in enumerate(sentences) if sentence not in taken), key=score, reverse=True)
        best = next((n for n in ranked if is_allowed(sorted([*picked, n]))), None)
        if best is None:
            break
        picked.append(best)
        for term in terms[best]:
            weights[term] /= 2
    return sorted(picked)


def outline(page: Page) -> str:
    """The opening sentence and the headings, or for want of both, the start of the listings."""
    sections = [f"Sections: {clipped('; '.join(page.headings))}"] if page.headings else []
    return " ".join([*page.sentences[:1], *sections]) or clipped(" ".join(" ".join(page.listings).split()))


def _terms(text: str) -> list[str]:
    def is_long_enough(word: str) -> bool:
        return 4 <= len(word) <= 40 or (len(word) in (2, 3) and word[0] >= "\u30a0")

    return [word for word in words(text) if is_long_enough(word) and word[0].isalpha() and word not in _FILLER]
