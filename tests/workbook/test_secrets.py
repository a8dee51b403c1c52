"""What counts as a secret, and the trackers that must stay off. Every secret here is made up."""

import shlex

import pytest

from slowbook import redaction


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


@pytest.mark.parametrize(
    "text",
    [
        "train.py --hf_token FAKEword --lr 1",
        "train.py --password=FAKE",
        "train.py --db.password 'FAKE two words'",
        "train.py trainer.logger.api_key=FAKEword",
        "train.py --openai_key FAKE1a2b3c4d",
        "['train.py', '--secret', 'FAKEword']",
        "{'wandb_api_key': 'FAKEword'}",
        '{"apiKey": "FAKEword"}',
        "Namespace(access_token='FAKEword', lr=1)",
        "os.environ['HF_TOKEN'] = 'FAKEword'",
        "Authorization: Bearer FAKEword",
        "client_secret: FAKE9word",
        "redis://:FAKE@p@ss@cache.invalid/0",
        "https://files.invalid/data?token=FAKEword",
        "logged in with hf_" + "FAKEaB3dE5" * 3,
        "sk-proj-" + "FAKE123456" * 3,
        "ghp_" + "FAKE" * 9,
        "AKIA" + "FAKE" * 4,
        "got " + "FAKEa1b2" * 4,
        "-----BEGIN RSA PRIVATE KEY-----\nFAKE\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_hidden(text):
    hidden = redaction.redactor()(text)
    assert "FAKE" not in hidden and "[secret]" in hidden and "ss@" not in hidden
    assert redaction.redactor()(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "train.py --image_key=pixel_values --monitor_key val/top1 --cache_key imagenet1000",
        "train.py --tokenizer_name bert-base-uncased --max_tokens 4096 --pad_token endoftext",
        "train.py --use_auth_token --token {token} --password $PASSWORD --use_auth_token=True",
        "token = tokenizer(text); sorted(rows, key=operator.itemgetter(1)); password = args.word",
        "KeyError: 'token'\nThe token was not found. Unexpected key: encoder.layer",
        "https://github.com/pytorch/pytorch/commit/" + "0123456789abcdef" * 2 + "01234567",
        "aten::_scaled_dot_product_flash_attention_for_cpu RobertaForSequenceClassification",
        "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32_warpgroupsize1x1x1",
        "runs/20261225-203239-queue_starvation-ef7774 http://localhost:8888/a@b",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert redaction.redactor()(text) == text


def test_a_secret_that_was_given_is_hidden_wherever_it_recurs():
    redaction.learn({"target": "train.py --password FAKEone", "settings": {"token": "FAKEtwo"}})
    redaction.learn({"vary": "api_key=FAKEthree,FAKEfour"})
    redaction.learn_from_source("API_KEY = 'FAKEfive'\ntoken = tokens")
    said = {"FAKEone": ["FAKEtwo FAKEthree FAKEfour FAKEfive tokens"], "image/png": "FAKEone"}
    assert redaction.redacted(said) == {
        "[secret]": ["[secret] " * 4 + "tokens"],
        "image/png": "FAKEone",
    }


@pytest.mark.parametrize("value", ["$FAKEword", "<FAKEword", "(FAKEword", "FAKE,rest;end"])
@pytest.mark.parametrize("form", ["--password '{}'", "--password={}"])
def test_a_typed_secret_is_hidden_whole_whatever_its_characters(form, value):
    target = f"train.py {form} --lr 1"
    redaction.learn({"target": target.format(value)})
    assert redaction.redactor()(target.format(value)) == target.format("[secret]")


def test_a_short_password_in_a_variables_address_is_hidden_alone(monkeypatch):
    monkeypatch.setenv("DATABASE", "postgres://me:wxyz@db.invalid")
    assert redaction.redactor()("tried wxyz") == "tried [secret]"


@pytest.mark.parametrize("token", ["FAKEword", "FAKE one", "FAKE'two'FAKE", 'FAKE"$three'])
def test_a_command_for_the_terminal_gets_its_secrets_back(token):
    typed = [shlex.join(["train.py", "--token", token, "--lr", "1"]), "password=FAKEother"]
    redaction.learn(typed)
    words = ["compare", typed[0], typed[0].replace(".py", "_new.py"), "--set", typed[1]]
    stored = redaction.redactor()(redaction.command_line(words))
    assert "FAKE" not in stored
    assert shlex.split(redaction.restored(stored, typed)) == words


def test_the_working_folder_is_no_password(monkeypatch):
    monkeypatch.setenv("PWD", "/home/someone/project")
    monkeypatch.setenv("MYSQL_PWD", "FAKEword")
    said = redaction.redactor()("/home/someone/project/train.py FAKEword")
    assert said == "/home/someone/project/train.py [secret]"
