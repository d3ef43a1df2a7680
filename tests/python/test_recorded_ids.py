"""Recorded ids keep their tokens, and no route is placed by a guess."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small_models import random_tokens, small_model
from test_replay import FIRST, recorded, replayed, rerouted, without_tokens
from torch.nn.functional import pad
from torch.testing import assert_close

import moekit

STORED = Path(__file__).parents[1] / "abi" / "released-routes.pt"


def changed(routes, change):
    return {name: change(ids) for name, ids in routes.items()}


def saved(ids):
    file = io.BytesIO()
    torch.save(ids, file)
    file.seek(0)
    return torch.load(file)


def buffered(ids):
    buffer = torch.empty(ids.shape, dtype=torch.int16)
    for row in range(len(ids)):
        buffer[row] = ids[-1 - row]
    return buffer


def swapped(ids):
    ids = ids.clone()
    ids[[0, 1]] = ids[[1, 0]]
    return ids


CHANGES = {
    "clone": lambda ids: ids.clone().detach().contiguous().data,
    "copy": lambda ids: copy.deepcopy(copy.copy(ids)),
    "copy_": lambda ids: torch.empty(ids.shape, dtype=torch.int64).copy_(ids),
    "to": lambda ids: ids.cpu().to(torch.uint8).long().to("cpu", torch.int16),
    "pickle": lambda ids: pickle.loads(pickle.dumps(ids)).clone(),
    "save": lambda ids: saved(ids[:]).to(torch.int16),
    "rows": lambda ids: ids[torch.tensor([1, 2, 0], device=ids.device)],
    "flip": lambda ids: ids.flip(0).roll(1, dims=0),
    "stack": lambda ids: torch.stack(list(ids)[::-1]),
    "cat": lambda ids: torch.cat(tensors=ids.split([1, 2])[::-1]),
    "columns": lambda ids: torch.cat([ids[:, 4:], ids[:, :4]], 1),
    "packed": lambda ids: ids.view(1, -1, 2),
    "layers": lambda ids: torch.stack([ids, ids], -1).permute(3, 0, 1, 2)[1],
    "pad": lambda ids: pad(ids, (0, 0, 3, 1), value=-1),
    "pad_sequence": lambda ids: torch.nn.utils.rnn.pad_sequence([ids[0, :2], *ids], True, -1),
    "edits": lambda ids: torch.where(ids >= 0, (ids + 1).clamp(min=0) - 1, -1),
    "table": lambda ids: torch.arange(8, device=ids.device)[ids],
    "buffer": buffered,
    "swapped": swapped,
}


def test_tokens_follow_the_ids(device):
    sampler, tokens = moekit.patch(small_model("mixtral", device)), random_tokens(device, 3)
    routes, trainer, order = recorded(sampler, tokens), rerouted(sampler), [2, 0, 1]
    expected = changed(routes, lambda ids: ids[order])
    for name, change in CHANGES.items():
        given = changed(routes, change)
        assert_close(replayed(trainer, given, tokens[order]), expected, msg=name)
        with pytest.raises(ValueError, match="was not recorded"):
            replayed(trainer, given, tokens.flip(1))


@pytest.fixture
def setting():
    sampler, tokens = moekit.patch(small_model("mixtral")), random_tokens(batch=3)
    return rerouted(sampler), recorded(sampler, tokens), tokens


def test_a_slice_serves_only_what_it_holds(setting):
    trainer, routes, tokens = setting
    part = changed(routes, lambda ids: ids[1:, :5])
    assert_close(replayed(trainer, part, tokens[1:, :5]), part)
    for other in tokens[:2, :5], tokens[1:, :6], tokens[1:, 1:6]:
        with pytest.raises(ValueError, match="was not recorded"):
            replayed(trainer, part, other)
    with pytest.raises(ValueError, match="cannot write other tokens' ids into a slice"):
        routes[FIRST][0].copy_(routes[FIRST][1])
    with pytest.raises(ValueError, match="several tokens' ids"):
        replayed(trainer, changed(routes, lambda ids: ids.mT), tokens)


def test_edited_ids_keep_their_tokens(setting):
    trainer, routes, tokens = setting
    routes[FIRST][1, :, 0], routes[FIRST][1, :, 1] = 3, 4
    seen = replayed(trainer, routes, tokens[1:2])[FIRST]
    assert seen.tolist() == [[[3, 4]] * 9] and f"{seen[0, 0, 1]:02d}" == "04"


def test_ids_without_tokens_serve_one_batch(setting):
    trainer, routes, tokens = setting
    with moekit.replay(trainer, without_tokens(routes)):
        for width in 4, 4, 9, 4:
            expected = changed(routes, lambda ids, width=width: ids[:, :width])
            assert_close(recorded(trainer, tokens[:, :width]), expected)
        for other in tokens.flip(0), tokens[:, 4:8]:
            with pytest.raises(ValueError, match=r"serve one batch.*input_ids"):
                trainer(other)


def test_a_block_alone_shows_no_tokens():
    block, x = moekit.patch(small_model("mixtral")).model.layers[0].mlp, torch.randn(2, 2, 3, 32)
    with moekit.record(block) as routes:
        block(x[0]), block(x[1])
    with pytest.raises(ValueError, match="any may fit"), moekit.replay(block, routes):
        block(x[1])
    with moekit.replay(block, without_tokens(routes)):
        block(x[0])
        with pytest.raises(ValueError, match="serve one batch"):
            block(x[1])


def test_stated_tokens_place_ids_from_a_server(setting):
    trainer, routes, tokens = setting
    given = changed(routes, lambda ids: pad(ids, (0, 0, 2, 0)).numpy()[:, :-1])
    padded = pad(tokens, (2, 0))
    with moekit.replay(trainer, given, input_ids=padded.numpy(), attention_mask=padded != 0):
        for row in 2, 0:
            seen = recorded(trainer, tokens[row : row + 1])[FIRST]
            assert torch.equal(seen[0, :-1], routes[FIRST][row, :-1])
        with pytest.raises(ValueError, match="was not recorded"):
            trainer(tokens.flip(1))
    for wrong, cause in [
        (dict(input_ids=tokens[:2]), "input_ids: expected shape"),
        (dict(input_ids=tokens[0]), "input_ids: expected integers"),
        (dict(attention_mask=tokens), "attention_mask: expected none"),
        (dict(input_ids=tokens, attention_mask=padded), "attention_mask: expected shape"),
    ]:
        with pytest.raises(ValueError, match=cause), moekit.replay(trainer, routes, **wrong):
            pass


def test_a_cache_that_was_filled_before_the_block(setting):
    trainer, routes, tokens = setting

    def rest(routes):
        output = trainer(tokens[:, :4])
        name = next(name for name in ("cache", "past_key_values") if name in output)
        return replayed(trainer, routes, tokens[:, 4:], **{name: output[name]})

    expected = changed(routes, lambda ids: ids[:, 4:])
    for given in routes, expected, without_tokens(expected), rest(routes):
        assert_close(rest(given), expected)
    with pytest.raises(ValueError, match="may or may not cover the cache"):
        rest(without_tokens(routes))


def test_embeddings_are_known_by_their_tokens(setting):
    trainer, routes, tokens = setting
    vectors = trainer.model.embed_tokens(tokens.flip(0))
    seen = replayed(trainer, routes, None, inputs_embeds=vectors)
    assert_close(seen, changed(routes, lambda ids: ids.flip(0)))
    with pytest.raises(ValueError, match="does not show its tokens"):
        replayed(trainer, routes, None, inputs_embeds=vectors + 1)


def test_like_tokens_with_other_images_are_not_taken_for_each_other(setting):
    trainer, _, tokens = setting
    tokens, images = tokens[[0, 0, 1]], torch.randn(3, 4)
    routes = recorded(trainer, tokens, pixel_values=images)
    assert_close(replayed(trainer, routes, tokens, pixel_values=images), routes)
    seen = replayed(trainer, routes, tokens[2:], pixel_values=images[2:])
    assert torch.equal(seen[FIRST], routes[FIRST][2:])
    with pytest.raises(ValueError, match="maybe with other images"):
        replayed(trainer, routes, tokens[1:], pixel_values=images[1:])


def test_the_last_token_of_a_generation_chooses_for_itself():
    sampler, prompts = moekit.patch(small_model("mixtral")), random_tokens(batch=3, length=4)
    prompts[0, :2] = 0
    with moekit.record(sampler) as routes:
        tokens = sampler.generate(prompts, attention_mask=prompts != 0, max_new_tokens=3)
    trainer, routes = rerouted(sampler), changed(routes, saved)
    for rows, has_mask in ([0, 1, 2], True), ([0, 1, 2], False), ([2, 0], True):
        inputs = dict(attention_mask=tokens[rows] != 0) if has_mask else {}
        seen = replayed(trainer, routes, tokens[rows], **inputs)[FIRST]
        assert torch.equal(seen[:, 2:-1], routes[FIRST][rows, 2:])
        assert torch.equal(seen[:, -1], recorded(trainer, tokens[rows], **inputs)[FIRST][:, -1])
    with pytest.raises(ValueError, match="was not recorded"):
        replayed(trainer, routes, pad(tokens[1:], (0, 1), value=5))


@pytest.mark.parametrize("form", ["bare", "with_tokens", "with_keys"])
def test_stored_routes_replay(form):
    """`record` around `generate`, saved by each release. The first stored no tokens."""
    stored, model = torch.load(STORED), moekit.patch(small_model("mixtral"))
    routes, tokens = stored[form], stored["tokens"]
    rows = [0, 1, 2] if form == "bare" else [2, 0]
    tokens = tokens[:, :-1] if form == "bare" else tokens[rows]
    seen = replayed(model, changed(routes, torch.clone), tokens, attention_mask=tokens != 0)
    assert_close(
        *(
            changed(r, lambda ids: ids[:, 2:8])
            for r in (seen, changed(routes, lambda ids: ids[rows]))
        )
    )


def test_a_file_opens_without_moekit_and_in_any_order_of_imports(setting, tmp_path):
    torch.save(setting[1], tmp_path / "routes.pt")
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "routes.pt")
    program = """
import sys, moekit, torch
routes = torch.load(sys.argv[1])
torch.save({name: ids[1:].long() for name, ids in routes.items()}, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "routes.pt"], check=True)
    trainer, routes, tokens = setting
    seen = replayed(trainer, torch.load(tmp_path / "routes.pt"), tokens[[2, 1]])
    assert torch.equal(seen[FIRST], routes[FIRST][[2, 1]])
