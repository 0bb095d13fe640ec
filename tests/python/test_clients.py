"""Other people's clients, unmodified, against a real model."""

import asyncio
import json

import lm_eval
import pytest
import torch
import transformers
from lm_eval.tasks import TaskManager
from pydantic import BaseModel
from serving import serving

# Greedy, and on the tier that every machine has, so that the replies are the same everywhere.
REPEATABLE = ["--temp", 0, "--cpu-tier", "avx2", "--exact", "--ctx", 2048]
CITIES = ["Paris", "Tokyo", "Lima"]
QUESTIONS = [f"What is the weather in {city}?" for city in CITIES]
FACT = "Ada is 36 years old. Give her name and age as JSON."
WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


class Person(BaseModel):
    name: str
    age: int


ADA = Person(name="Ada", age=36)


@pytest.fixture(scope="module")
def url(hexpert, granite):
    with serving(hexpert, granite, *REPEATABLE) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture(autouse=True)
def settings(url, monkeypatch):
    """All that a user sets, with telemetry off."""
    for name, value in {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "HF_DATASETS_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def get_weather():
    """A tool that must be called once for each city."""
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return f"It is {10 + len(city)} degrees in {city}."

    yield get_weather
    assert asked == CITIES


def assert_told(answer, city):
    assert str(10 + len(city)) in answer


def test_openai(get_weather):
    from openai import OpenAI

    chat = OpenAI().chat.completions
    asked = [{"role": "user", "content": FACT}]
    typed = chat.parse(model="m", messages=asked, response_format=Person)
    assert typed.choices[0].message.parsed == ADA
    assert OpenAI().responses.parse(model="m", input=FACT, text_format=Person).output_parsed == ADA
    messages = []

    def reply():
        tools = [{"type": "function", "function": WEATHER}]
        messages.append(chat.create(model="m", messages=messages, tools=tools).choices[0].message)
        return messages[-1]

    for question, city in zip(QUESTIONS, CITIES, strict=True):
        messages.append({"role": "user", "content": question})
        (call,) = reply().tool_calls
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert_told(reply().content, city)


def test_anthropic(get_weather):
    from anthropic import Anthropic, beta_tool

    client = Anthropic()
    usual = {"model": "m", "max_tokens": 200}
    asked = [{"role": "user", "content": FACT}]
    assert client.messages.parse(**usual, messages=asked, output_format=Person).parsed_output == ADA
    messages = []
    for question, city in zip(QUESTIONS, CITIES, strict=True):
        messages.append({"role": "user", "content": question})
        runner = client.beta.messages.tool_runner(
            **usual, messages=list(messages), tools=[beta_tool(get_weather)]
        )
        for message in runner:
            messages.append({"role": "assistant", "content": message.content})
            messages += filter(None, [runner.generate_tool_call_response()])
        assert_told(message.content[0].text, city)


def test_pydantic_ai(get_weather):
    from pydantic_ai import Agent

    assert Agent("openai:m", output_type=Person).run_sync(FACT).output == ADA
    agent = Agent("openai:m", tools=[get_weather])
    history = []
    for question, city in zip(QUESTIONS, CITIES, strict=True):
        result = agent.run_sync(question, message_history=history)
        history = result.all_messages()
        assert_told(result.output, city)


def test_openai_agents(get_weather):
    from agents import Agent, Runner, function_tool

    async def converse():
        typed = await Runner.run(Agent("reader", output_type=Person), FACT)
        assert typed.final_output == ADA
        agent = Agent("forecaster", tools=[function_tool(get_weather)])
        history = []
        for question, city in zip(QUESTIONS, CITIES, strict=True):
            result = await Runner.run(agent, [*history, {"role": "user", "content": question}])
            history = result.to_input_list()
            assert_told(result.final_output, city)

    asyncio.run(converse())


def test_langchain(get_weather):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m")
    assert model.with_structured_output(Person).invoke(FACT) == ADA
    agent = create_agent(model, [get_weather])
    history = []
    for question, city in zip(QUESTIONS, CITIES, strict=True):
        history = agent.invoke({"messages": [*history, ("user", question)]})["messages"]
        assert_told(history[-1].text, city)


def test_lm_eval_scores_choices_as_transformers_does(url, granite, tmp_path):
    questions = [
        {"text": "The capital of France is", "choices": ["Rome", "Paris", "a small dog"], "is": 1},
        {"text": "Two plus two makes", "choices": ["four", "seventeen", "nine"], "is": 0},
        {"text": "Water freezes into", "choices": ["steam", "warm sand", "ice"], "is": 2},
    ]
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "is",
        "metric_list": [{"metric": "acc"}],
    }

    def scores(model, arguments=None):
        tasks = TaskManager(include_defaults=False)
        result = lm_eval.simple_evaluate(model, arguments, tasks=[task], task_manager=tasks)
        return [pair[0] for s in result["samples"]["local"] for pair in s["filtered_resps"]]

    served = {"base_url": f"{url}/v1/completions", "model": str(granite)}
    ours = scores("local-completions", served)
    model = transformers.AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite)
    expected = []
    for question in questions:
        start = len(tokenizer.encode(question["text"]))
        for choice in question["choices"]:
            ids = torch.tensor(tokenizer.encode(f"{question['text']} {choice}"))
            with torch.no_grad():
                logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
            expected.append(logprobs.gather(1, ids[1:, None])[start - 1 :].sum().item())
    assert ours == pytest.approx(expected, abs=0.02)
