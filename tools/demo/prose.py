"""Text that means nothing: filler, system prompts, invented names and questions beyond the model."""

from random import Random

from tools.demo.marks import GAP


def options(text: str) -> list[str]:
    return [option.strip() for option in text.split("|")]


GLUE = """the the the a a an of of to to and and in in is is was were are it that this for on with as at by from or but
not be has have had will can you your I my we they he she his her our their there here all some no so if then when
what who how why where which do does me about up out over after before very more one two again""".split()  # noqa: SIM905
WORDS = """time day night year week morning people man woman child friend house home room door window road river sea
hill tree grass sun moon rain wind water fire stone bird dog cat horse fish bread tea book letter story poem word
question answer work school town city world train boat garden table light music game money market number code list
line page file text data report meeting plan idea reason thing way part place end side go goes went come came make
made take took give see saw look know think say said tell write read find keep open close run walk play help use need
want like live start stop turn move show explain remember follow good new old long short small large little great
high low early late quiet warm cold green blue yellow red white dark slowly always never often back down away only
helpful assistant friendly brief please user secret name capital sky weather""".split()  # noqa: SIM905
ONSETS = [*"bbcddfghjkllmmnnpprrssttvwyz", "", "", "", "br", "ch", "cr", "fl", "gr", "pl", "qu", "sh", "st", "th", "tr"]
VOWELS = [*"aaaaeeeeiiiooouuy", "ai", "au", "ea", "ee", "ia", "io", "oo", "ou"]
CODAS = [*"bcdfgkllmnnnprrssttvwx", *[""] * 18, "ck", "ff", "gh", "ll", "nd", "ng", "nt", "rd", "rg", "st"]
LETTERS = "abcdefghijklmnopqrstuvwxyz" + "aaceeehiilnnoorrsstt"
ENDINGS = ["s", "ed", "ing", "er", "ly", "tion", "es"]
SYMBOLS = "()[]{}<>\"'`*#_-+=/\\|@%&$:;~^\t\néüñçøßжыλ中文日本語😀—“”"
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a friendly assistant. Answer briefly.",
    "Be brief.",
    "You are Flashover.",
    "Answer the user's questions. Use the tools when you need them.",
    "Think step by step.",
]
OPENERS = options("""What is|What is the|What is a|What are|What's the|What is your|Who is|Who was the|Who wrote|
How do I|How many|How does|How is the|Why is the|Why do|Where is|When did|Can you|Do you|Are you a|Is the|Is it|Say|
Tell me a|Tell me about|Write a|Write me a|Explain|Give me a|Describe the|Translate|Summarize|List|Please|I want to|
I am|Help me|What is the capital of|What color is""")


def invented_word(rng: Random, longest: int = 3) -> str:
    if rng.random() < 0.15:
        return "".join(rng.choices(LETTERS, k=rng.randint(2, 2 * longest + 1)))
    syllables = range(rng.randint(1, longest))
    return "".join(rng.choice(ONSETS) + rng.choice(VOWELS) + rng.choice(CODAS) for _ in syllables)


def word_to_copy(rng: Random) -> str:
    """Pieces of real words bring in the rare tokens, which invented syllables never spell."""

    def piece() -> str:
        whole = rng.choice(WORDS + GLUE)
        cut = rng.randrange(len(whole))
        return rng.choice([whole, whole, whole[cut:], whole[: cut + 1], rng.choice(LETTERS), invented_word(rng, 1)])

    if rng.random() < 0.35:
        return invented_word(rng, 2)
    return "".join(piece() for _ in range(rng.choice([1, 2, 2, 2, 3]))).lower()


def word(rng: Random) -> str:
    draw = rng.random()
    if draw < 0.42:
        return rng.choice(GLUE)
    if draw < 0.76:
        return rng.choice(WORDS)
    if draw < 0.81:
        return rng.choice(WORDS) + rng.choice(ENDINGS)
    if draw < 0.91:
        return invented_word(rng)
    if draw < 0.94:
        return invented_word(rng, 2).capitalize()
    if draw < 0.97:
        return str(rng.randrange(10 ** rng.randint(1, 4)))
    if draw < 0.98:
        return rng.choice(WORDS).upper()
    return "".join(rng.choices(SYMBOLS, k=rng.randint(1, 2)))


def phrase(rng: Random, fewest: int, most: int) -> str:
    return " ".join(word(rng) for _ in range(rng.randint(fewest, most)))


def sentence(rng: Random) -> str:
    if rng.random() < 0.06:  # looks like a fact to recall
        subject = rng.choice(["time", "room", "train", "page", "answer", invented_word(rng, 2), invented_word(rng, 2)])
        return f"{rng.choice(['The', 'My'])} {subject} is {rng.choice([rng.randrange(10_000), word(rng)])}."
    text = phrase(rng, 2, 7)
    if rng.random() < 0.2:
        text += ", " + phrase(rng, 2, 4)
    return text[0].upper() + text[1:] + rng.choice("........!?")


def filler(rng: Random, sentences: int) -> str:
    return "".join(sentence(rng) + GAP + rng.choice("       \n") for _ in range(sentences))


def system_prompt(rng: Random) -> str:
    opening = rng.choice([*SYSTEM_PROMPTS, f"You are {phrase(rng, 1, 4)}.", sentence(rng), sentence(rng)])
    return f"{opening} {filler(rng, rng.choice([0, 0, 1, 2]))}".strip()


def stray_request(rng: Random) -> str:
    draw = rng.random()
    if draw < 0.45:
        return f"{rng.choice(OPENERS)} {phrase(rng, 1, 4)}{rng.choice('??.')}"
    if draw < 0.6:
        opener = rng.choice([rng.choice(OPENERS), "What is the capital of"])
        return f"{opener} {invented_word(rng).capitalize()}?"
    if draw < 0.68:
        operation = rng.choice([" * ", "*", " times ", " - ", "-", " minus ", " / "])
        return f"What is {rng.randrange(100)}{operation}{rng.randrange(100)}?"
    if draw < 0.72:
        operands = rng.sample([rng.randrange(100, 2000), rng.randrange(10 ** rng.randint(1, 3))], 2)
        return f"What is {operands[0]} + {operands[1]}?"
    if draw < 0.82:
        return phrase(rng, 1, 2)
    return " ".join(sentence(rng) for _ in range(rng.choice([1, 1, 1, 3])))


def as_typed(rng: Random, text: str) -> str:
    """Vary a request's case and last punctuation. Placeholders in braces keep their case."""
    draw = rng.random()
    if draw < 0.3:
        text = text.lower()
    elif draw < 0.38 and len(text) < 18 and "{" not in text:
        text = text.upper()
    if rng.random() < 0.35:
        text = text.rstrip(".?!") + rng.choice(["", "", "", "", ".", "!", "?", "??", " ?", "..."])
    return text
