"""Small chat templates that write calls as each family of models does, and are as particular as those are."""

_TAKES_ONE_CALL = "{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}"
_WANTS_SHORT_ID = "{{ raise_exception('bad id') if call.id | length != 9 }}"
_ALTERNATES = (
    "{% for m in messages[(messages[0].role == 'system') | int:] if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('empty reply') if m.role == 'assistant' and not m.content }}{% endfor %}"
)
_QUOTED = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_THINK = "<think>{{ m.reasoning_content }}</think>"


def _each_argument(text):
    return "{% for k, v in call.function.arguments.items() %}" + text + "{% endfor %}"


def _template(call, around=("", ""), between="", thought="", first=""):
    calls = "{% for call in m.tool_calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    source = (
        first + "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }})"
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls.join(around) + "{% endif %}(end){% endfor %}"
        "{{ '(assistant)' if add_generation_prompt }}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would drop the line breaks that follow tags.


def _dsml(section):
    attributes = 'name="{{ k }}" string="{{ (v is string) | tojson }}"'
    argument = f"<｜DSML｜parameter {attributes}>{_VALUE}</｜DSML｜parameter>\n"
    call = f'<｜DSML｜invoke name="{_NAME}">\n{_each_argument(argument)}</｜DSML｜invoke>\n'
    return _template(call, (f"<｜DSML｜{section}>\n", f"</｜DSML｜{section}>"), thought=_THINK)


_DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_QWEN_ARGUMENT = "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
_MINIMAX_ARGUMENT = '<parameter name="{{ k }}">' + _VALUE + "</parameter>\n"
_GLM_ARGUMENT = "<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n"
_GLM_CALL = f"<tool_call>{_NAME}\n{_each_argument(_GLM_ARGUMENT)}</tool_call>"

# By the name of the format that each should be found to have, and then any version.
TEMPLATES = {
    "hermes": _template("<tool_call>\n{{ call.function | tojson }}\n</tool_call>", between="\n", thought=_THINK),
    "llama3_json": _template(_TAKES_ONE_CALL + '{"name": "' + _NAME + '", "parameters": ' + _JSON + "}"),
    "mistral list": _template(
        _WANTS_SHORT_ID + "{{ dict(call.function, id=call.id) | tojson }}",
        ("[TOOL_CALLS][", "]"),
        ", ",
        first=_ALTERNATES,
    ),
    "mistral ids": _template(
        f"{_WANTS_SHORT_ID}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}", first=_ALTERNATES
    ),
    "mistral named": _template(
        f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", thought="[THINK]{{ m.reasoning_content }}[/THINK]", first=_ALTERNATES
    ),
    "qwen3_coder": _template(
        f"<tool_call>\n<function={_NAME}>\n{_each_argument(_QWEN_ARGUMENT)}</function>\n</tool_call>",
        between="\n",
        thought=_THINK,
    ),
    "glm45": _template(_GLM_CALL, between="\n", thought=_THINK),
    "glm47": _template(_GLM_CALL.replace("\n", ""), thought=_THINK),
    "minimax_m2": _template(
        f'<invoke name="{_NAME}">\n{_each_argument(_MINIMAX_ARGUMENT)}</invoke>\n',
        ("<minimax:tool_call>\n", "</minimax:tool_call>"),
        thought=_THINK,
    ),
    "gemma4": _template(
        "<|tool_call>call:" + _NAME + "{{ value(call.function.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        first=_QUOTED,
    ),
    "kimi_k2": _template(
        "{% set _ = ids.append(call.id) %}<|tool_call_begin|>{{ ids.pop() }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        first="{% set ids = [] %}",
    ),
    "deepseek_v3": _template(
        "{% if m.content is none %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
        + _NAME
        + "\n```json\n{{ '' + call.function.arguments }}\n```<｜tool▁call▁end｜>{% endif %}",
        _DEEPSEEK_SECTION,
        "\n",
    ).replace("{{ m.content }}", "{{ m.content or '' }}"),
    "deepseek_v31": _template(
        f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>", _DEEPSEEK_SECTION
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "openai": (
        "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}"
        "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% for call in (m.tool_calls or [])[:1] %}{{ ' to=functions.' }}"
        + _NAME
        + "<|channel|>commentary json<|message|>"
        + _JSON
        + "<|call|>{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
        "{% endfor %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "generic": (
        "{% for m in messages %}{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"
        "({{ m.role }}){{ m.content }}(end){% endfor %}{{ '(assistant)' if add_generation_prompt }}"
    ),
}
# It takes arguments only as an object, and turns only in order.
XML_IN_STRICT_TURNS = _ALTERNATES + TEMPLATES["qwen3_coder"]

# How a reply starts, for one template of each format of thoughts.
THOUGHTS = {
    "hermes": "<think>\nA stop.\n</think>\n\n",
    "mistral named": "[THINK]A stop.[/THINK]",
    "gemma4": "<|channel>thought\nA stop.\n<channel|>",
    "openai": "<|channel|>analysis<|message|>A stop.<|end|><|start|>assistant",
}
