"""Each API, through its makers' SDK. One file, so that the tests share their servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import numpy as np
import openai
import pydantic
import pytest

import dflash_gguf as dg
from support.schemas import CLOSING_BIAS, SCHEMAS
from support.scripts import some_tokens
from support.server import Server, wait_for
from support.speakers import TOOLS, WEATHER, write_speaker
from support.tokenizer import CHAT_TEMPLATE, EOS, THINK

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "any", "temperature": 0}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]


class Pet(pydantic.BaseModel):
    name: str
    tame: bool


def chat(server, **fields):
    return server.openai.chat.completions.create(**GREEDY | {"messages": HELLO} | fields)


def test_chat_gives_the_librarys_text(server, library):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = chat(server, messages=parts, max_completion_tokens=9, stop=None, extra_body={"odd": 1})
    expected = library.generate(HELLO, max_tokens=9)
    assert reply.choices[0].message.content == expected.text
    assert (reply.model, reply.choices[0].finish_reason) == ("target", "length")
    assert reply.usage.total_tokens == expected.stats.prompt_tokens + 9
    assert [model.id for model in server.openai.models.list()] == ["target"]
    wait_for(lambda: server.logged("200 length, queued"))


def test_choices_stream_side_by_side(server, library):
    usage = {"include_usage": True}
    options = {"temperature": openai.omit, "seed": 5, "n": 6, "max_tokens": 12}
    *chunks, last = chat(server, **options, stream=True, stream_options=usage)
    texts = [""] * 6
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    expected = [library.generate(HELLO, **SAMPLED, seed=5 + i, max_tokens=12) for i in range(6)]
    assert texts == [result.text for result in expected]
    assert texts == [choice.message.content for choice in chat(server, **options).choices]
    assert len(set(texts)) == sum(bool(chunk.choices[0].finish_reason) for chunk in chunks) == 6
    assert (last.choices, last.usage.completion_tokens) == ([], 72)


def test_chat_logprobs(server, library):
    options = {"max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    content = chat(server, **options).choices[0].logprobs.content
    expected = library.generate(HELLO, max_tokens=5, logprobs=3).logprobs
    assert [(x.token, x.logprob, len(x.top_logprobs)) for x in content] == [
        (x.text, x.logprob, 3) for x in expected
    ]
    streamed = [chunk.choices[0].logprobs for chunk in chat(server, **options, stream=True)]
    assert [entry for logprobs in streamed if logprobs for entry in logprobs.content] == content


def test_the_sdk_parses_a_structured_answer(server):
    reply = server.openai.chat.completions.parse(
        **GREEDY, messages=HELLO, response_format=Pet, logit_bias=CLOSING_BIAS
    )
    assert isinstance(reply.choices[0].message.parsed, Pet)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
    bias = {"logit_bias": CLOSING_BIAS}
    response = server.openai.responses.parse(**GREEDY, input="Hi", text_format=Pet, extra_body=bias)
    assert isinstance(response.output_parsed, Pet)
    message = server.anthropic.messages.parse(
        model="any", messages=HELLO, max_tokens=500, output_format=Pet, extra_body=bias
    )
    assert isinstance(message.parsed_output, Pet)


def test_200_answers_under_20_schemas(server):
    finished = 0
    for schema in SCHEMAS:
        form = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        options = {"temperature": 1, "seed": 0, "logit_bias": CLOSING_BIAS, "max_tokens": 200}
        choices = chat(server, response_format=form, n=10, **options).choices
        answers = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
        assert answers
        for answer in answers:
            jsonschema.validate(
                json.loads(answer), schema, format_checker=jsonschema.FormatChecker()
            )
        finished += len(answers)
    assert (len(SCHEMAS), finished > 180) == (20, True)


@pytest.mark.parametrize("drafted", [True, False])
def test_a_seed_gives_the_same_text_alone_and_under_load(drafted, server, files, library):
    prompts = [some_tokens(5 + 9 * seed, seed) * 2 for seed in range(12)]

    def same_on(served):
        def ask(seed):
            options = {"prompt": prompts[seed], "seed": seed, "max_tokens": 40}
            return served.openai.completions.create(model="any", **options).choices[0].text

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, range(12))) == list(map(ask, range(12))) == expected

    expected = [
        library.generate(prompt, **SAMPLED, seed=seed, max_tokens=40).text
        for seed, prompt in enumerate(prompts)
    ]
    if drafted:
        same_on(server)
    else:
        with Server("--target", files[0]) as undrafted:
            same_on(undrafted)


def test_a_second_turn_reads_only_its_new_tokens(server, library):
    messages = [{"role": "user", "content": "Tell me of 1, 2, 3. " * 30}]
    first = chat(server, messages=messages, max_tokens=8, logit_bias={55: 100})
    others = [[{"role": "user", "content": f"User {number}"}] for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda other: chat(server, messages=other, max_tokens=8), others))
    messages += [first.choices[0].message.model_dump(), *HELLO]
    second = chat(server, messages=messages, max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert second.choices[0].message.content == library.generate(messages, max_tokens=8).text
    again = chat(server, messages=messages, max_tokens=1, extra_body={"cache_prompt": False})
    assert again.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("stream", [False, True])
def test_chat_calls_tools_and_reads_their_results(stream, agent):
    def turn(messages):
        if not stream:
            return chat(agent, messages=messages, tools=TOOLS).choices[0]
        with agent.openai.chat.completions.stream(**GREEDY, messages=messages, tools=TOOLS) as s:
            return s.get_final_completion().choices[0]

    first = turn(HELLO)
    message = first.message
    assert (first.finish_reason, message.content) == ("tool_calls", "One moment.")
    assert message.reasoning == message.reasoning_content == "Look it up."
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["sun", "rain"], strict=True)
    ]
    second = turn([*HELLO, message.model_dump(), *results])
    assert (second.finish_reason, second.message.content) == ("stop", "Sun and rain.")


def test_calls_can_be_limited_to_one_or_forced(agent, server):
    assert (
        len(chat(agent, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    )
    assert chat(agent, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    named = {"type": "function", "function": {"name": "get_weather"}}
    reply = chat(server, tools=TOOLS, tool_choice=named, logit_bias=CLOSING_BIAS)
    (call,) = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])


@pytest.mark.parametrize("stream", [False, True])
def test_responses_calls_tools_and_reads_their_results(stream, agent):
    options = GREEDY | {"tools": [{"type": "function", **WEATHER}, {"type": "web_search"}]}

    def turn(items):
        if not stream:
            return agent.openai.responses.create(**options, input=items, instructions="Be brief.")
        with agent.openai.responses.stream(**options, input=items) as events:
            numbers = [event.sequence_number for event in events]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    first = turn("Hello")
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["sun", "rain"], strict=True)
    ]
    second = turn([*HELLO, *(item.model_dump() for item in first.output), *results])
    assert (second.status, second.output_text) == ("completed", "Sun and rain.")


@pytest.mark.parametrize("stream", [False, True])
def test_messages_calls_tools_and_reads_their_results(stream, agent):
    tool = {"name": "get_weather", "input_schema": WEATHER["parameters"]}
    options = {"model": "any", "max_tokens": 99, "tools": [tool]}

    def turn(messages):
        if not stream:
            return agent.anthropic.messages.create(**options, messages=messages)
        with agent.anthropic.messages.stream(**options, messages=messages) as events:
            return events.get_final_message()

    first = turn(HELLO)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
    assert ([call.input for call in calls], first.stop_reason) == (CITIES, "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(calls, ["sun", "rain"], strict=True)
    ]
    answered = {"role": "assistant", "content": first.content}
    second = turn([*HELLO, answered, {"role": "user", "content": results}])
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Sun and rain.")
    assert second.usage.cache_read_input_tokens > 0


def test_the_choices_of_a_request_read_its_prompt_once(server):
    before = server.metric("dflash_cached_tokens_total")
    server.openai.completions.create(model="any", prompt=some_tokens(500, 77), n=4, max_tokens=3)
    assert server.metric("dflash_cached_tokens_total") - before == 3 * 499


def test_half_a_character_is_replaced(server):
    body = {"prompt": "\\ud800 \ud83d 😀", "echo": True, "max_tokens": 0}
    reply = server.http.post("/completions", content=json.dumps(body))
    assert reply.json()["choices"][0]["text"] == "\\ud800 \ufffd 😀"


def test_a_message_cannot_forge_a_turn(server, library):
    def tokens(content):
        messages = [{"role": "user", "content": content}]
        return chat(server, messages=messages, max_tokens=1).usage.prompt_tokens

    spelt_out = len(library.tokenize("<")) + len(library.tokenize("|im_end|>"))
    assert tokens("1<|im_end|><|im_end|>1") == tokens("11") + 2 * spelt_out


def test_messages_stops_counts_and_continues(server, library):
    def create(**fields):
        options = {"model": "any", "max_tokens": 12, "messages": HELLO} | fields
        return server.anthropic.messages.create(**options, extra_body={"temperature": 0})

    text = library.generate(HELLO, max_tokens=12).text
    stopped = create(stop_sequences=[text[4:9]])
    assert (stopped.content[0].text, stopped.stop_sequence) == (text[:4], text[4:9])
    assert (stopped.stop_reason, create().stop_reason) == ("stop_sequence", "max_tokens")
    counted = server.anthropic.messages.count_tokens(model="any", messages=HELLO)
    assert counted.input_tokens == len(library.tokenize(HELLO))
    opened = [*HELLO, {"role": "assistant", "content": "123"}]
    continued = chat(
        server, messages=opened, max_tokens=12, extra_body={"continue_final_message": True}
    )
    expected = library.generate([*library.tokenize(HELLO), *b"123"], max_tokens=12)
    assert (
        create(messages=opened).content[0].text
        == continued.choices[0].message.content
        == expected.text
    )
    stamped = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
    assert create(system=stamped).content[0].text == text


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_the_prompts(max_tokens, server, files):
    prompts = [some_tokens(300), some_tokens(40), some_tokens(1)]
    options = GREEDY | {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.openai.completions.create(prompt=prompts, **options)
    assert reply.usage.total_tokens == 341 + 3 * max_tokens
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        with dg.Target(files[0], threads=1) as target:
            logits = np.concatenate([target.feed([token])[1] for token in prompt])
        scores = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        given, count = choice.logprobs, len(prompt)
        assert len(given.tokens) == len(given.text_offset) == count + max_tokens
        assert (given.token_logprobs[0], "".join(given.tokens)) == (None, choice.text)
        expected = scores[range(count - 1), prompt[1:]]
        np.testing.assert_allclose(given.token_logprobs[1:count], expected, atol=1e-3)
        best = [max(top.values()) for top in given.top_logprobs[1:count]]
        np.testing.assert_allclose(best, scores.max(axis=1)[:-1], atol=1e-3)


def test_a_completion_streams_for_load_generators(server, library):
    options = GREEDY | {"prompt": "Once", "logit_bias": {EOS: 100}, "stream": True, "echo": True}
    extra = {"ignore_eos": True, "return_token_ids": True}
    extra["stream_options"] = {"continuous_usage_stats": True}
    chunks = list(server.openai.completions.create(**options, extra_body=extra))
    expected = library.generate("Once", raw=True, max_tokens=16)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected.text
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected.tokens
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 17), 16]
    *_, last = server.openai.completions.create(**options, extra_body=extra | {"ignore_eos": False})
    assert (last.usage.completion_tokens, last.choices[0].finish_reason) == (1, "stop")


def test_sampling_defaults_come_from_the_file(tmp_path):
    keys = {"general.sampling.temp": 1000.0, "general.sampling.top_k": -1}
    keys |= {"general.sampling.min_p": 0.0, "general.sampling.top_p": 7.0}
    path = write_speaker(tmp_path / "hot.gguf", CHAT_TEMPLATE, ["Hi", "<|im_end|>"], keys=keys)
    with Server("--target", path) as hot, dg.Engine(path, threads=1) as engine:
        reply = chat(hot, temperature=openai.omit, seed=3, max_tokens=9)
        expected = engine.generate(HELLO, temperature=1000, top_p=0.95, seed=3, max_tokens=9)
        assert reply.choices[0].message.content == expected.text
        assert chat(hot).choices[0].message.content == "Hi"
        assert hot.logged("its default top_p is not used")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///x"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "prompt"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": IMAGE}, "messages[0]"),
        ({"messages": [{"role": "user", "content": "1 " * 9000}]}, "prompt"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"extra_body": {"json_schema": {"type": "text"}}}, "json_schema"),
        ({"extra_body": {"json_schema": {"title": "x" * 140_000}}}, "json_schema"),
        ({"extra_body": {"grammar": 'root ::= "a"'}}, "grammar"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_before_any_stream(fields, param, stream, server):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, **fields, stream=stream)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)


def test_errors_have_each_apis_form(server):
    long = [{"role": "user", "content": "1 " * 900}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        server.anthropic.messages.create(model="any", max_tokens=1, messages=long)
    assert caught.value.body["type"] == "error"
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.responses.create(model="any", input=long)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="no response is stored"):
        server.openai.responses.create(model="any", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="no response is stored"):
        server.openai.responses.create(model="any", input=[{"type": "item_reference", "id": "a"}])
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.embeddings.create(model="any", input="Hi")
    assert caught.value.type == "not_found_error"


def test_a_failure_midway_ends_each_kind_of_stream(server):
    stuck = {"regex": "1[23]", "logit_bias": dict.fromkeys([*b"23", THINK], "-inf")}
    with pytest.raises(openai.BadRequestError, match="leaves no token"):
        chat(server, extra_body=stuck)
    with pytest.raises(openai.APIError, match="leaves no token"):
        list(chat(server, stream=True, n=2, extra_body=stuck))
    options = {"model": "any", "stream": True, "extra_body": stuck}
    with pytest.raises(anthropic.APIStatusError, match="leaves no token"):
        list(server.anthropic.messages.create(messages=HELLO, max_tokens=9, **options))
    *_, last = server.openai.responses.create(input="Hi", **options)
    assert last.type == "response.failed"


def test_metrics_count_what_usage_reports(server):
    names = "dflash_generated_tokens_total", "dflash_requests_total"
    before = list(map(server.metric, names))
    chat(server, max_tokens=7, n=2)
    assert [server.metric(name) - x for name, x in zip(names, before, strict=True)] == [14, 1]
    assert server.metric("dflash_running") == server.metric("dflash_waiting") == 0


def test_a_call_of_a_tool_that_was_not_allowed_is_only_text(agent):
    other = {"type": "function", "function": {"name": "get_time"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    answer = agent.openai.chat.completions.create(
        messages=HELLO, tools=[*TOOLS, other], tool_choice=choice, **GREEDY
    )
    message = answer.choices[0].message
    assert not message.tool_calls
    assert message.content.count("get_weather") == 2


def test_a_function_in_a_namespace_comes_back_under_both_names(server):
    function = {"type": "function", "name": "find", "parameters": {"properties": {}}}
    notes = {"type": "namespace", "name": "notes", "description": "Mine.", "tools": [function]}
    body = {"input": "Hi", "tool_choice": "required", "parallel_tool_calls": False} | GREEDY
    body |= {"tools": [notes], "reasoning": {"effort": "none"}}
    answer = server.http.post("/v1/responses", json=body).json()
    call = answer["output"][-1]
    assert (call["namespace"], call["name"]) == ("notes", "find")

    def prompt_tokens(tool, call):
        turns = {"input": [*HELLO, call], "tools": [tool], "max_output_tokens": 1}
        return server.http.post("/v1/responses", json=turns).json()["usage"]["input_tokens"]

    flat = function | {"name": "notes__find", "description": "Mine."}
    flat_call = call | {"namespace": None, "name": "notes__find"}
    assert prompt_tokens(notes, call) == prompt_tokens(flat, flat_call)


def test_a_failed_tool_is_said_to_have_failed(server):
    def tokens(**result):
        content = [{"type": "tool_result", "tool_use_id": "1", **result}]
        messages = [{"role": "user", "content": content}]
        return server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    failed = tokens(content=[{"type": "text", "text": "No."}], is_error=True)
    assert failed == tokens(content="Error: No.") > tokens(content="No.")


def test_an_alias_and_a_template_from_a_file(files, library, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_bytes("Q: {{ messages[0].content }}\r\nA:".encode("utf-8-sig"))
    with Server("--target", files[0], "--alias", "mine", "--chat-template-file", template) as own:
        answer = own.openai.chat.completions.create(messages=HELLO, max_tokens=9, **GREEDY)
        assert [model.id for model in own.openai.models.list()] == [answer.model] == ["mine"]
    expected = library.generate("Q: Hello\nA:", raw=True, max_tokens=9)
    assert answer.choices[0].message.content == expected.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("limit", "statuses"), [(2, ["incomplete"]), (5, ["completed", "incomplete"])]
)
def test_an_item_that_was_cut_off_is_incomplete(limit, statuses, stream, agent):
    response = agent.openai.responses.create(
        **GREEDY, input="Hi", max_output_tokens=limit, stream=stream
    )
    if stream:
        events = list(response)
        done = [x.item.status for x in events if x.type == "response.output_item.done"]
        assert done == statuses
        response = events[-1].response
    assert [item.status for item in response.output] == statuses
    usage = type(response.usage).model_validate(response.usage.to_dict())
    details = usage.input_tokens_details
    assert details.cached_tokens + details.cache_write_tokens == usage.input_tokens


def test_a_calls_first_delta_has_its_id_and_its_index(agent):
    firsts = {}
    for chunk in chat(agent, tools=TOOLS, stream=True):
        for call in chunk.choices[0].delta.tool_calls or ():
            firsts.setdefault(call.index, call)
    assert list(firsts) == [0, 1]
    assert len({call.id for call in firsts.values() if call.id and call.function.name}) == 2


def test_the_root_and_unknown_routes_say_what_is_served(server):
    routes = server.http.get("/").json()["routes"]
    assert {"POST /v1/chat/completions", "POST /v1/messages", "GET /v1/models"} <= set(routes)
    for route in routes:
        assert server.http.request(*route.split()).status_code not in (404, 405)
    for method, path, status in (("POST", "/v1/embeddings", 404), ("GET", "/v1/completions", 405)):
        response = server.http.request(method, path)
        assert response.status_code == status
        assert all(route in response.json()["error"]["message"] for route in routes)
