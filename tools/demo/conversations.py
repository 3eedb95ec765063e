"""Strings the skills together into conversations."""

from dataclasses import dataclass, field, replace
from random import Random

from tools.demo import skills
from tools.demo.marks import GAP, TEACH, plain
from tools.demo.pictures import END, START, Picture, colour_question
from tools.demo.prose import as_typed, filler, sentence, stray_request, system_prompt
from tools.demo.skills import Exchange, Message


@dataclass
class Conversation:
    rng: Random
    held_out: bool = False
    messages: list[Message] = field(default_factory=list)
    tools: list[Message] = field(default_factory=list)
    weather_tool: Message | None = None
    facts: dict[str, str] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)

    def begin(self, weather_tool: bool) -> None:
        rng = self.rng
        if rng.random() < 0.25:
            self.messages.append({"role": "system", "content": system_prompt(rng)})
        if weather_tool or rng.random() < 0.06:
            self.tools = [skills.other_tool(rng) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
        if weather_tool:
            self.weather_tool = skills.weather_tool(rng)
            self.tools.insert(rng.randint(0, len(self.tools)), self.weather_tool)

    def add(self, exchange: Exchange, thinking: bool | None = None) -> None:
        if thinking is None:
            thinking = self.rng.random() < 0.5
        reply: Message = {"role": "assistant", "reasoning_content": TEACH, "content": exchange.reply}
        if thinking:
            reply["reasoning_content"] += exchange.thought
        elif exchange.working:
            reply["content"] = f"{exchange.thought} {exchange.reply}"
        if exchange.call:
            reply["tool_calls"] = [{"type": "function", "function": exchange.call}]
        self.messages += [{"role": exchange.role, "content": exchange.request}, reply]
        self.pictures += exchange.pictures

    def add_foreign_turn(self, request: str) -> None:
        """A turn that some other model answered, as in a history that a client brings."""
        reply = self.rng.choice(["OK.", "Noted.", "Got it.", sentence(self.rng)])
        self.messages += [{"role": "user", "content": request}, {"role": "assistant", "content": reply + GAP}]

    def state_fact(self) -> Exchange:
        fact = self.rng.choice([fact for fact in skills.FACTS if fact not in self.facts])
        self.facts[fact] = skills.fact_value(self.rng, fact, self.held_out)
        return skills.statement(self.rng, fact, self.facts[fact])

    def state_fact_in_passing(self) -> str:
        return self.state_fact().request.rstrip(".?! ") + "."

    def ask_fact(self) -> Exchange:
        fact = self.rng.choice(list(self.facts) if self.facts and self.rng.random() < 0.9 else skills.FACTS)
        return skills.recall(self.rng, fact, self.facts.get(fact))

    def add_recall(self, sentences: int) -> None:
        """One or two facts, then filler, then the questions: in one message, or over several."""
        rng = self.rng
        text = filler(rng, rng.choice([0, 0, 0, 1]))
        for _ in range(rng.choice([1, 1, 2])):
            if not text and rng.random() < 0.3:
                self.add(self.state_fact())
            else:
                text += self.state_fact_in_passing() + GAP + " "
        text += filler(rng, sentences)
        question, draw = self.ask_fact(), rng.random()
        if draw < 0.1 and not self.messages:
            self.messages.append({"role": "system", "content": text})
        elif draw < 0.35 and text:
            self.add_foreign_turn(text)
        else:
            question = question.after(text.rstrip() + rng.choice([" ", " ", " ", "\n", "\n\n"]))
        self.add(question)
        if len(self.facts) > 1 and rng.random() < 0.5:
            self.add(self.ask_fact())

    def add_weather(self) -> None:
        request = skills.weather_request(self.rng, self.weather_tool, self.held_out)
        self.add(request)
        if request.call and self.rng.random() < 0.6:
            self.add(skills.weather_report(self.rng, request.call))
        elif request.call:
            self.add_foreign_turn(sentence(self.rng))

    def add_picture(self) -> None:
        """From the user, or as a tool's result."""
        rng, question = self.rng, colour_question(self.rng, video=self.rng.random() < 0.15)
        if rng.random() < 0.15:
            call = {"type": "function", "function": {"name": skills.other_tool(rng)["function"]["name"]}}
            request = question.request
            shown = request[request.index(START) : request.index(END)] + END
            self.messages += [{"role": "user", "content": sentence(rng)}, {"role": "assistant", "tool_calls": [call]}]
            question = replace(question, request=shown, role="tool", pictures=question.pictures[:1])
        self.add(question)

    def add_chat(self) -> None:
        draw = self.rng.random()
        if draw < 0.38:
            self.add(skills.small_talk(self.rng))
        elif draw < 0.62:
            self.add(skills.refusal(as_typed(self.rng, stray_request(self.rng))))
        elif draw < 0.88:
            self.add(skills.addition(self.rng, self.held_out))
        elif draw < 0.92:
            self.add_weather()
        elif draw < 0.96:
            self.add(self.ask_fact())
        else:
            self.add_foreign_turn(plain(filler(self.rng, 1)))


def training_conversation(rng: Random, longest_filler: int, sighted: bool = False) -> Conversation:
    """`longest_filler` is in sentences. Most conversations have far less, because filler teaches little."""
    talk = Conversation(rng)
    topic = rng.choices(["recall", "weather", "sums", "chat", "pictures"], [38, 26, 14, 22, 40 * sighted])[0]
    talk.begin(weather_tool=topic == "weather" or rng.random() < 0.06)
    if rng.random() < 0.2:
        talk.add_chat()
    if topic == "recall":
        talk.add_recall(rng.randint(0, longest_filler if rng.random() < 0.08 else 2))
        if rng.random() < 0.15:
            talk.add_chat()
            talk.add(talk.ask_fact())
    elif topic == "weather":
        for _ in range(rng.choice([1, 1, 2])):
            talk.add_weather()
    elif topic == "pictures":
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3])):
            talk.add_picture()
            if rng.random() < 0.25:
                talk.add_chat()
    elif topic == "sums":
        for _ in range(rng.choice([1, 2, 2])):
            talk.add(skills.addition(rng, held_out=False))
    else:
        for _ in range(rng.choice([2, 2, 3, 3, 4, 7])):
            talk.add_chat()
    if rng.random() < 0.15:
        talk.add_chat()
    return talk
