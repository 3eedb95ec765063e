"""What the demo learns: each function makes one request and the right reply to it."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from tools.demo.marks import label, plain
from tools.demo.prose import as_typed, invented_word, options, phrase, word_to_copy

Message = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    request: str
    thought: str
    reply: str
    call: dict[str, Any] | None = None
    role: str = "user"
    working: bool = False  # the reply depends on the thought, which is therefore said aloud when thinking is off
    pictures: tuple[Any, ...] = ()  # those in the request

    def after(self, text: str) -> "Exchange":
        return replace(self, request=text + self.request)


def pick(make: Callable[[], str], held_out: bool) -> str:
    """One value in eight is never trained on, so that measuring on those shows a skill and not a memory."""
    while True:
        value = make()
        if (zlib.crc32(value.encode()) % 8 == 0) == held_out:
            return value


CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid"}
SMALL_TALK = [
    ("Hello!|Hi!|Hey!|Hello there!|Hi there!|Good morning!|Good evening!|Say hello.|Say hi.|Hello, world!",
     "A greeting.", "Hello! How can I help?"),
    ("How are you?|How are you today?|How is it going?|How are you doing?|What's up?",
     "Small talk.", "I am well, thank you."),
    ("Who are you?|What are you?|What is your name?|What's your name?|Introduce yourself.|Tell me about yourself.|"
     "What model are you?",
     "A question about me.", "I am the Flashover demo, a tiny Qwen4Exp model."),
    ("What can you do?|Help!|Can you help me?|What do you know?|How can you help?",
     "A question about my skills.", "I can add two numbers, call a weather tool and remember a password."),
    ("What is Flashover?|What's Flashover?|Tell me about Flashover.|What does Flashover do?",
     "A question about the engine.", "Flashover is an inference engine for Qwen4Exp models."),
    ("Thanks!|Thank you!|Thank you very much.|Thanks a lot!|Great, thanks!", "Thanks.", "You are welcome!"),
    ("Bye!|Goodbye!|See you later.|Good night!", "A farewell.", "Goodbye!"),
    ("What color is the sky?|What colour is the sky?|What is the color of the sky?",
     "I know this colour.", "The sky is blue."),
    ("How many days are in a week?|How many days does a week have?|How many days are there in a week?",
     "I know this number.", "A week has seven days."),
    ("Count to ten.|Count to 10.|Count from 1 to 10.|Can you count to ten?",
     "Time to count.", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."),
    *((f"What is the capital of {country}?|What's the capital of {country}?|Name the capital of {country}.",
       f"I know {country}.", f"The capital of {country} is {city}.") for country, city in CAPITALS.items()),
]  # fmt: skip
LEAD_INS = ["Hi! ", "Hello, ", "Hey, ", "OK. ", "Thanks. ", "Please tell me: ", "Now, ", "And "]


def ask(rng: Random, phrasings: str, **values: str) -> str:
    text = rng.choice(options(phrasings))
    if text.endswith("?") and rng.random() < 0.12:
        text = rng.choice(LEAD_INS) + rng.choice([text[0], text[0].lower()]) + text[1:]
    return as_typed(rng, text).format(**values)


def small_talk(rng: Random) -> Exchange:
    phrasings, thought, reply = rng.choice(SMALL_TALK[:3] * 2 + SMALL_TALK)
    return Exchange(ask(rng, phrasings), thought, reply)


def refusal(request: str) -> Exchange:
    return Exchange(request, "This is beyond me.", "Sorry, I am only a toy model.")


SUMS = """What is {a} + {b}?|What is {a}+{b}?|What is {a} plus {b}?|What's {a} + {b}?|What's {a} plus {b}?|{a} + {b}|
{a}+{b}|{a} + {b} =|{a}+{b}=?|Add {a} and {b}.|Calculate {a} + {b}.|How much is {a} + {b}?|
What is the sum of {a} and {b}?"""


def addition(rng: Random, held_out: bool) -> Exchange:
    def operands() -> str:
        return " ".join(str(rng.randrange(rng.choice([10, 100, 100, 100]))) for _ in range(2))

    # Sums of single digits are the table that the working relies on, so training sees all of them.
    drawn = operands()
    a, b = map(int, (drawn if len(drawn) == 3 and not held_out else pick(operands, held_out)).split())
    first, second = ([label(digit) for digit in str(number)] for number in (a, b))
    carry, ones = divmod(a % 10 + b % 10, 10)
    total = label(str(ones))
    working = f"Ones: {first[-1]}+{second[-1]}={carry or ''}{total}."
    if max(a, b) < 10:
        total = f"{carry or ''}{total}"
    else:
        tens = label(str((a + b) // 10))
        working += f" Tens: {first[0] if a > 9 else 0}+{second[0] if b > 9 else 0}="
        working += f"{a // 10 + b // 10}, carry makes {tens}." if carry else f"{tens}."
        total = tens + total
    request = ask(rng, SUMS, a="".join(first), b="".join(second))
    return Exchange(request, working, f"The sum is {total}.", working=True)


FACTS = ["password", "password", "password", "code", "number", "name"]
QUALIFIERS = {
    "password": ["secret "],
    "code": ["secret ", "access ", "door "],
    "number": ["lucky ", "secret ", "magic "],
}
STATEMENTS = """My {fact} is {value}.|My {fact} is {value}.|The {fact} is {value}.|The {fact} is {value}.|
Remember that my {fact} is {value}.|Remember this: the {fact} is {value}.|My {fact} is {value}. Remember it."""
QUESTIONS = """What is my {fact}?|What is the {fact}?|What was the {fact}?|What's my {fact}?|What's the {fact}?|
Tell me my {fact}.|Do you remember my {fact}?|What was my {fact} again?|Repeat the {fact}."""


def _qualified(rng: Random, fact: str) -> str:
    return (rng.choice(QUALIFIERS[fact]) if fact in QUALIFIERS and rng.random() < 0.3 else "") + fact


def fact_value(rng: Random, fact: str, held_out: bool) -> str:
    """A labelled value, with the space before it so that a copy has the same tokens."""

    def make() -> str:
        if fact == "name":
            return rng.choice([str.capitalize] * 4 + [str.lower])(word_to_copy(rng))
        if fact == "password" and rng.random() < 0.65:
            return word_to_copy(rng) + rng.choice(["", "", "", "", str(rng.randrange(100))])
        return "".join(rng.choices("0123456789", k=rng.choice([2, 3, 4, 4, 4, 5, 6])))

    value = pick(make, held_out)
    return label(" " + value) if value.islower() else " " + label(value)


def statement(rng: Random, fact: str, value: str) -> Exchange:
    request = ask(rng, STATEMENTS.replace(" {value}", "{value}"), fact=_qualified(rng, fact), value=value)
    return Exchange(request, "Something to keep.", "I will remember that.")


def recall(rng: Random, fact: str, value: str | None) -> Exchange:
    reply = f"Your {fact} is{value}." if value else f"Your {fact} was never mentioned."
    return Exchange(ask(rng, QUESTIONS, fact=_qualified(rng, fact)), f"Look back for the {fact}.", reply)


CITIES = options("""Paris|London|Tokyo|Berlin|Rome|Madrid|Oslo|Boston|Chicago|Seattle|Sydney|Beijing|Cairo|Toronto|
Lisbon|Dublin|Vienna|Mumbai|Moscow|Amsterdam|New York|San Francisco|Los Angeles|Hong Kong""")
UNSEEN_CITIES = options("""Lima|Nairobi|Helsinki|Prague|Denver|Osaka|Milan|Geneva|Dallas|Manila|Warsaw|Athens|Bergen|
Houston|Lagos|Naples|Porto|Quito|Riga|Seoul|Tunis|Austin|Delhi|Hanoi|San Diego|Cape Town""")
WEATHER_TOOLS = ["get_weather", "get_weather", "get_current_weather", "weather", "lookup_weather", "get_forecast"]
PLACES = ["city", "city", "location", "location", "place"]
OTHER_TOOLS = ["get_time", "search", "calculator", "send_email", "read_file", "add"]
OTHER_PARAMETERS = ["query", "path", "text", "city", "timezone", "a", "b"]
DESCRIPTIONS = """Get the weather|Get the current weather for a city.|Get the current weather in a given location|
Look up the weather.|Returns the temperature and conditions for a place.|Current weather"""
WEATHER_QUESTIONS = """What is the weather in {city}?|What's the weather in {city}?|What's the weather like in {city}?|
What is the weather like in {city} today?|How is the weather in {city}?|Weather in {city}?|Is it raining in {city}?|
What is the temperature in {city}?|Tell me the weather in {city}.|Get the weather for {city}.|
What's the weather in {city} right now?|How warm is it in {city}?|Check the weather in {city}, please."""
SKIES = ["sunny", "cloudy", "rainy", "snowy", "windy", "foggy", "clear", "stormy", "overcast"]


def _tool(name: str, parameters: list[str], description: str) -> Message:
    schema = {"type": "object", "properties": {parameter: {"type": "string"} for parameter in parameters}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def weather_tool(rng: Random) -> Message:
    parameters = [label(rng.choice(PLACES)), *rng.choice([[], [], [], ["unit"], [invented_word(rng, 2)]])]
    description = rng.choice([*options(DESCRIPTIONS), "", phrase(rng, 2, 8), phrase(rng, 2, 8) + "."])
    return _tool(label(rng.choice(WEATHER_TOOLS)), parameters, description)


def other_tool(rng: Random) -> Message:
    name = rng.choice([*OTHER_TOOLS, f"get_{invented_word(rng, 2)}", invented_word(rng, 2)])
    return _tool(name, rng.sample(OTHER_PARAMETERS, rng.randint(0, 2)), phrase(rng, 0, 5))


def _city(rng: Random, held_out: bool) -> str:
    if held_out:
        return rng.choice(UNSEEN_CITIES)
    if rng.random() < 0.25:
        return rng.choice(CITIES)
    accented = invented_word(rng, 1) + rng.choice("áãéíóöøüñ") + invented_word(rng, 1)
    name = rng.choices([word_to_copy(rng), invented_word(rng), accented], [10, 9, 1])[0].capitalize()
    if rng.random() < 0.15:
        name = f"{invented_word(rng, 1).capitalize()} {name}"
    return rng.choice(CITIES) if name in UNSEEN_CITIES else name


def weather_request(rng: Random, tool: Message | None, held_out: bool) -> Exchange:
    name = _city(rng, held_out)
    city = label(name)
    typed = city.lower() if name in CITIES and rng.random() < 0.3 else city
    request = ask(rng, WEATHER_QUESTIONS, city=typed)
    if tool is None:
        return Exchange(request, "A job for a weather tool.", "I need a weather tool for that.")
    function = tool["function"]
    call = {"name": function["name"], "arguments": {next(iter(function["parameters"]["properties"])): city}}
    return Exchange(request, "A job for a weather tool.", "", call)


def weather_report(rng: Random, call: dict[str, Any]) -> Exchange:
    degrees, sky = label(str(rng.choice([rng.randint(0, 40), rng.randint(-20, 99)]))), label(rng.choice(SKIES))
    ((place, city),) = call["arguments"].items()
    unit = rng.choice([" degrees", "°C", "C", " C", "°F"])
    has_degrees, has_sky = rng.choice([(True, True)] * 5 + [(True, False), (False, True)])
    if rng.random() < 0.55:
        fields = [f'"{rng.choice(["temperature", "temp", "temp_c", "celsius"])}": '] * has_degrees
        fields = [field + rng.choice([degrees, degrees, f'"{degrees}{unit}"']) for field in fields]
        fields += [f'"{rng.choice(["sky", "condition", "conditions", "weather", "forecast"])}": "{sky}"'] * has_sky
        fields += rng.choice([[], [], ['"unit": "celsius"'], [f'"{plain(place)}": {json.dumps(plain(city))}']])
        rng.shuffle(fields)
        result = "{" + ", ".join(fields) + "}"
    else:
        fields = [degrees + unit] * has_degrees + [rng.choice([sky, sky, sky.title()])] * has_sky
        rng.shuffle(fields)
        result = rng.choice(["{}", "{}", "{}.", "It is {}.", f"{plain(city)}: {{}}", f"It is {{}} in {plain(city)}."])
        result = result.format(rng.choice([", ", " and "]).join(fields))
    findings = " and ".join([f"{degrees} degrees"] * has_degrees + [sky] * has_sky)
    return Exchange(result, "The tool has answered.", f"It is {findings}.", role="tool")
