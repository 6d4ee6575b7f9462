"""Tools, a Hermes-style chat template, and copies of models that have it."""

import shutil
from pathlib import Path

from tests.hub_models import hub_folder

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 12},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
}
PING = {"name": "ping", "description": "Says pong."}

HERMES = r"""
{%- if tools %}
{{- '<|im_start|>system\nYou can call these functions:\n' }}
{%- for tool in tools %}{{ (tool | tojson) + '\n' }}{% endfor %}
{{- 'Call one with <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
{{- '<|im_start|>' + ('user' if turn.role == 'tool' else turn.role) + '\n' }}
{{- '<tool_response>' if turn.role == 'tool' }}
{{- turn.content }}
{{- '</tool_response>' if turn.role == 'tool' }}
{%- for call in turn.tool_calls %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
# As Qwen3.5's, it opens the reasoning itself, or closes it at once.
THINKING = HERMES + r"""{{ '<think>\n' }}{{ '\n</think>\n\n' if enable_thinking is false }}"""


def with_template(model, folder, template=HERMES):
    """A copy of a model's folder, or of a hub model, with another chat template."""
    if not Path(model).is_dir():
        model = hub_folder(model)
    shutil.copytree(model, folder, copy_function=_link_or_copy, dirs_exist_ok=True)
    Path(folder, "chat_template.jinja").write_text(template)
    return str(folder)


def _link_or_copy(source, target):
    if source.endswith(".safetensors"):
        Path(target).symlink_to(source)
    else:
        shutil.copyfile(source, target)
