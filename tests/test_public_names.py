"""What programs may rely on. A release may add to these lists, and never take from them."""

import pytest
import typer

import abreast
from abreast.cli import build_app
from abreast.fleet import FleetSettings
from abreast.server.app import build_app as build_server
from abreast.server.rewards.service import RewardService
from abreast.server.settings import ServerSettings

MEMBERS = {
    "AbreastError": "",
    "Chunk": """text token_ids logprobs finish_reason prompt_tokens completion_tokens cached_tokens
        prompt_token_ids prompt_text prompt_logprobs reduced_max_tokens replica""",
    "EditJudge": "score grade aclose",
    "Fleet": "generate agenerate stream info tokenize counters workers close aclose",
    "Grader": "name fingerprint slots grade aclose",
    "Judge": "grade aclose",
    "Model": "info stream tokenize counters aclose",
    "ModelInfo": "name context slots engine device dtype exact notes versions",
    "ReplicaError": "",
    "Request": """messages prompt images sampling chat_template_kwargs processor_kwargs generated
        return_prompt_token_ids chunk_seconds""",
    "RequestError": "",
    "Response": "text image cut",
    "RewardClient": "score ascore grade agrade",
    "Row": "id request prompt label labels choices columns responses",
    "Run": "record summary score results rows request",
    "Sampling": """temperature top_p top_k min_p repetition_penalty presence_penalty
        frequency_penalty seed max_tokens min_tokens stop stop_token_ids ignore_eos
        skip_special_tokens logprobs prompt_logprobs json_schema regex choice""",
    "Score": "value answer reason details canonical unparsed",
    "UsageError": "",
    **dict.fromkeys(["evaluate", "aevaluate", "grade", "agrade", "load_grader", "trl_reward"], ""),
}
FLEET_KEYWORDS = """model engine replicas tensor_parallel dtype max_context lora trust_remote_code
    deterministic engine_args engine_command url ray ray_nodes concurrency start_timeout
    stall_timeout log_dir"""

FLEET = """engine replicas tensor-parallel dtype max-context lora trust-remote-code deterministic
    engine-arg engine-command url worker-urls url-key ray ray-node concurrency start-timeout
    stall-timeout log-dir"""
DATA = "out limit column subset split encoding"
REQUEST = """system prompt-template chat-template-kwargs no-chat-template processor-kwargs samples
    temperature top-p top-k min-p repetition-penalty presence-penalty frequency-penalty seed
    max-tokens min-tokens stop stop-token-id ignore-eos keep-special-tokens json-schema regex"""
JUDGING = """rubric score-range passes judge-temperature judge-seed judge-max-tokens judge-retries
    free-decoding quality-sees edit-prompts"""
GRADING = f"""grader by judge-model judge-url judge-key judge-engine judge-replicas judge-lora
    judge-engine-arg {JUDGING}"""
FLAGS = {
    "eval": f"{DATA} {REQUEST} {GRADING} {FLEET}",
    "generate": f"{DATA} {REQUEST} {FLEET}",
    "grade": f"{DATA} {GRADING} ray",
    "tasks": "",
    "serve": f"""host port api-key no-auth allow-image-host max-body-mb max-queue drain-timeout
        reward unscored-reward config {JUDGING} {FLEET}""",
    "check": "model url-key api-key timeout",
    "bench": f"""dataset-name data dataset-path num-prompts n input-len random-input-len output-len
        random-output-len sharegpt-output-len custom-output-len hf-output-len prefix-len
        random-prefix-len random-range-ratio images random-mm-base-items-per-request image-size
        random-mm-bucket-config ignore-eos temperature top-p top-k min-p processor-kwargs seed
        request-rate burstiness max-concurrency sweep num-warmups json output-json plot
        metric-percentiles percentile-metrics goodput save-result result-dir result-filename
        disable-tqdm base-url host port served-model-name max-model-len tensor-parallel-size
        data-parallel-size backend endpoint tokenizer async-engine model {FLEET}""",
    "diff": f"""model data grader a b referee referee-dtype referee-rows json
        {DATA} {REQUEST} {FLEET}""",
}
ROUTES = """/v1/chat/completions /v1/completions /v1/models /generate /tokenize /health /workers
    /metrics /reward /reward/slime /get_reward / /ping"""


def test_the_package_exports_these_names():
    assert set(abreast.__all__) == MEMBERS.keys()
    assert set(FleetSettings.__struct_fields__) == set(FLEET_KEYWORDS.split())


@pytest.mark.parametrize("name", MEMBERS)
def test_a_name_keeps_its_members(name):
    assert set(MEMBERS[name].split()) <= set(dir(getattr(abreast, name)))


def test_the_commands_have_these_flags():
    found = {
        name: {flag[2:] for one in command.params for flag in one.opts if flag[:2] == "--"}
        for name, command in typer.main.get_command(build_app()).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_server_has_these_routes():
    service = RewardService(None, ServerSettings(), abreast.load_grader("exact"), 0.0)
    paths = {resource.canonical for resource in build_server(service).router.resources()}
    assert {path for path in paths if not path.startswith("/abreast/")} == set(ROUTES.split())
