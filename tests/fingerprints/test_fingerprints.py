"""The fingerprint searches on both devices."""

from decimal import Decimal
from fractions import Fraction

import pytest
import torch

import foldnorm
from foldnorm import fingerprints as fp
from foldnorm.fingerprints import _memory, _search, _steps, _streaming

from fingerprints.oracle import (
    assert_equal,
    check_all,
    check_top_k,
    check_within,
    exact_scores,
    fraction,
    make_bits,
    make_sets,
)


def first_bits(lengths, bits, device="cpu"):
    return fp.pack(torch.arange(bits, device=device) < torch.as_tensor(lengths).to(device)[:, None])


def test_the_order_of_packed_bits(device):
    bits = torch.zeros(1, 15, device=device)
    bits[0, [0, 4, 6, 10, 11, 14]] = 1
    assert fp.pack(bits).tolist() == [[0x51, 0x4C]]
    assert_equal(fp.unpack(fp.pack(bits), 15), bits != 0)


@pytest.mark.parametrize("bits", [0, 1, 7, 8, 9, 166])
def test_packing_is_numpys(bits):
    numpy = pytest.importorskip("numpy")
    array = make_bits(5, bits, 0.4).numpy()
    packed = numpy.packbits(array, 1, bitorder="little")
    assert numpy.array_equal(fp.pack(array), packed)
    assert numpy.array_equal(fp.unpack(packed, bits), array)


@pytest.mark.parametrize(
    "bits",
    [
        1,
        8,
        17,
        33,
        64,
        166,
        511,
        512,
        513,
        881,
        1021,
        1024,
        1536,
        2048,
        2049,
        4096,
        5000,
        9000,
        16384,
    ],
)
@pytest.mark.parametrize("queries", [1, 3, 37])
def test_any_length(bits, queries, device):
    check_all(*make_sets(queries, 301, bits, device))


@pytest.mark.parametrize(
    "queries", [0, 1, 15, 16, 17, 257, pytest.param(1100, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("targets", [0, 1, 2, 31, 33, 9001])
def test_any_counts(queries, targets, device):
    check_all(*make_sets(queries, targets, 200, device))


@pytest.mark.parametrize("metric", ["tanimoto", fp.Tversky(0.9, 0.1)], ids=str)
@pytest.mark.parametrize("bits", [77, 1024, 2041])
def test_any_length_with_many_queries_and_any_density(bits, metric, device):
    a, b = make_sets(300, 400, bits, device, density=0.05)
    a[:50] = b[:50] = first_bits([0, *range(231, 279), bits], bits, device)
    check_all(a, b, metric=metric, empty=1.0)
    check_all(b, None, metric=metric, threshold=0)


@pytest.mark.parametrize("count", [0, 1, 2, 50, 3000])
def test_a_set_among_itself(count, device):
    check_all(make_sets(count, 0, 166, device)[0], None, threshold=0.9)


@pytest.mark.parametrize("k", [0, 1, 2, 33, 256, 1024, 1025, 4097, 60_000, 10**12])
@pytest.mark.parametrize("queries", [1, 20])
def test_any_k(k, queries, device):
    check_top_k(*make_sets(queries, 60_000, 128, device), k)


@pytest.mark.parametrize("order", ["rising", "falling", "equal", "periodic", "late", "disjoint"])
def test_any_order_of_the_targets(order, device):
    rows = torch.arange(300_000)
    lengths = {
        "rising": rows * 64 // len(rows),
        "falling": 64 - rows * 64 // len(rows),
        "equal": rows * 0 + 20,
        "periodic": (rows % 16 != 0) * 60,
        "late": (rows > 299_990) * 60,
        "disjoint": rows * 0,
    }[order]
    check_top_k(first_bits(range(0, 64, 2), 64, device), first_bits(lengths, 64, device), 10)


@pytest.mark.parametrize("empty", [0.0, 1.0, 0.6, -1.0, 2.0, 1e-30, float("inf")])
def test_empty_fingerprints(empty, device):
    a, b = make_sets(20, 20_000, 64, device)
    a[::3] = b[5::7] = 0
    check_all(a, b, empty=empty)
    check_all(a, None, empty=empty)


def test_every_quotient_is_correctly_rounded(device):
    bits = fp.MAX_BITS if device == "cuda" else 2048
    lengths = torch.arange(1, bits + 1, device=device)
    scores = fp.pairwise(first_bits(lengths, bits, device))
    shorter, longer = lengths.minimum(lengths[:, None]), lengths.maximum(lengths[:, None])
    assert torch.equal(scores, (shorter.double() / longer).float())


@pytest.mark.parametrize(
    "threshold", [0, 1e-9, 0.001, 0.1, 0.3, 0.35, 0.7, 0.7000001, 0.6999999, 0.8, 0.85, 0.999, 1]
)
def test_thresholds_are_exact(threshold, device):
    check_within(
        first_bits(range(0, 1001, 7), 1000, device),
        first_bits(range(1001), 1000, device),
        threshold,
    )


def test_a_threshold_means_what_was_typed():
    numpy = pytest.importorskip("numpy")
    a, b = first_bits([4], 8), first_bits([5], 8)
    for typed in (0.8, numpy.float32(0.8), torch.tensor(0.8), Fraction(4, 5), Decimal("0.8")):
        assert fp.within(a, b, typed).indices.tolist() == [0]
    assert fp.within(first_bits([5], 8), first_bits([7], 8), 5 / 7).indices.tolist() == [0]


METRICS = [
    "dice",
    fp.Tversky(0.7, 0.3),
    fp.Tversky(1, 0),
    fp.Tversky(0, 0.001),
    fp.Tversky(12.5, 3),
]


@pytest.mark.parametrize("metric", METRICS, ids=str)
@pytest.mark.parametrize(("queries", "bits"), [(1, 2048), (3, 17), (37, 166), (20, 16384)])
def test_any_length_with_other_metrics(queries, bits, metric, device):
    a, b = make_sets(queries, 301, bits, device)
    a[2::5] = b[5::7] = 0
    check_all(a, b, metric=metric, empty=0.65)
    check_all(b, None, metric=metric, threshold=0.999)


@pytest.mark.parametrize("metric", METRICS, ids=str)
@pytest.mark.parametrize("threshold", [0, 0.35, 0.7, 0.7000001, 1])
def test_thresholds_are_exact_with_other_metrics(threshold, metric, device):
    a, b = first_bits(range(0, 301, 7), 300, device), first_bits(range(301), 300, device)
    check_within(a, b, threshold, metric=metric)


def test_weights_that_are_no_short_fractions(device):
    a, b = make_sets(20, 300, 512, device)
    check_all(a, b, metric=fp.Tversky(0.123456789, 0.000012347))
    thirds = fp.pairwise(a, b, metric=fp.Tversky(1 / 3, 1 - 1 / 3))
    common, either = fraction(a, b, fp.Tversky(1, 2))
    assert_equal(thirds, (3 * common.double() / (either + 2 * common)).nan_to_num().float())


@pytest.mark.parametrize("few_match", [False, True])
@pytest.mark.parametrize("threshold", [0, 0.5, 0.7, 0.70000001, 0.69999999, 1])
@pytest.mark.parametrize("k", [0, 1, 7, 10**12])
def test_top_k_with_a_threshold(k, threshold, few_match, device, monkeypatch):
    monkeypatch.setattr(_search, "_few_match", lambda *_: few_match)
    a, b = make_sets(30, 90, 20, device, density=0.3)
    a[0], b[1] = first_bits([7, 10], 20, device)
    a[1] = b[2] = 0
    check_top_k(a, b, k, threshold=threshold)
    check_top_k(b, None, k, threshold=threshold, metric="dice", empty=0.7)
    check_top_k(a, b[:0], k, threshold=threshold)


@pytest.mark.parametrize(
    ("k", "threshold", "unused"), [(5000, 0.9, "nearest"), (3, 0.011, "matches")]
)
def test_with_both_limits_the_tighter_one_is_searched(k, threshold, unused, device, monkeypatch):
    monkeypatch.setattr(_search, unused, None)
    check_top_k(*make_sets(20, 9000, 256, device), k, threshold=threshold)


@pytest.mark.parametrize("pairs", [200, 5000])
def test_many_steps_that_overflow(pairs, monkeypatch, device):
    monkeypatch.setattr(_search, "_FIRST_CAPACITY", 100)
    monkeypatch.setattr(_steps, "_STEP_PAIRS", {device: pairs})
    a, b = make_sets(40, 150, 64, device)
    for k in (1, 20, 200):
        check_all(a, b, k, 0.3, -float("inf"))
        check_top_k(b, None, k)
    check_within(b, None, 0.3)


def test_words_strides_and_alignment(device):
    a, b = make_sets(20, 100, 256, device)
    expected = exact_scores(a, b)
    wide = torch.full((100, 51), 255, dtype=torch.uint8, device=device)
    wide[:, 3:35] = b
    forms = [b.view(torch.int32), b.view(torch.int64), wide[:, 3:35], b.T.contiguous().T]
    for targets in [*forms, b.view(torch.int32).T.contiguous().T]:
        assert_equal(fp.pairwise(a.view(torch.int32), targets), expected)
        assert_equal(fp.pairwise(targets, a), expected.T)
    assert_equal(fp.pairwise(a, b[::3]), expected[:, ::3])
    assert_equal(fp.pairwise(a, b[:1].expand(9, -1)), expected[:, :1].expand(-1, 9))


WORDS = [torch.int32, torch.uint32, torch.int64, torch.uint64]


@pytest.mark.parametrize("value", [2, 255, 0.5, -1, float("nan")])
def test_only_bits_are_packed(value, device):
    bits = torch.ones(3, 21, device=device)
    bits[2, 13] = value
    with pytest.raises(ValueError, match=rf"value {value}.* only 0 and 1.*pack\(x != 0\)"):
        fp.pack(bits)


@pytest.mark.parametrize("word", WORDS, ids=str)
@pytest.mark.parametrize("width", [2, 2048])
def test_counts_are_not_taken_for_words(word, width, device):
    counts = torch.zeros(100, width, device=device)
    counts[-2:, -2:] = torch.tensor([[1, 4], [2, 3]])
    counts = counts.to(word)
    for search in (fp.pairwise, lambda *x: fp.top_k(*x, 1), lambda *x: fp.within(*x, 0.5)):
        with pytest.raises(ValueError, match=r"holds counts from 0 to 4.*pairwise_counts"):
            search(counts[:1], counts)
    assert fp.pairwise(fp.pack(counts != 0))[-1, -2] == 1
    assert foldnorm.pairwise_tanimoto(counts)[-1, -2].item() == pytest.approx(14 / 16)


@pytest.mark.parametrize("word", WORDS, ids=str)
def test_sparse_words_are_not_taken_for_counts(word, device):
    query = first_bits([3], 128, device)
    for lengths in ([3] * 99 + [20], [64], [128]):
        targets = first_bits(lengths, 128, device)
        assert_equal(fp.pairwise(query.view(word), targets.view(word)), fp.pairwise(query, targets))
    one_word_each = torch.tensor([[3], [1]], device=device).to(word)
    one_bit_each = torch.tensor([[1, 1], [1, 0]], device=device).to(word)
    assert fp.pairwise(one_word_each)[0, 1] == fp.pairwise(one_bit_each)[0, 1] == 0.5


@pytest.mark.parametrize("word", WORDS, ids=str)
def test_words_are_not_taken_for_numbers(word):
    words = fp.pack(torch.rand(4, 2048) < 0.02).view(word)
    for x, y in ((words, words), (torch.zeros_like(words), words), (words[None], words[None])):
        with pytest.raises(ValueError, match=r"packed fingerprints.*fingerprints\.pairwise"):
            foldnorm.pairwise_tanimoto(x, y)
    assert (foldnorm.pairwise_tanimoto(words.double()).diagonal() - 1).abs().max() < 1e-12


def test_values_that_cannot_be_read_are_not_checked():
    counts = torch.randint(5, (3, 4, 8))
    expected = foldnorm.pairwise_tanimoto(counts.float())
    compiled = torch.compile(foldnorm.pairwise_tanimoto, fullgraph=True, backend="eager")
    for transformed in (torch.vmap(foldnorm.pairwise_tanimoto), compiled):
        torch.testing.assert_close(transformed(counts), expected)
    assert foldnorm.pairwise_tanimoto(counts.to("meta")).shape == expected.shape
    assert_equal(torch.vmap(fp.pack)((counts > 1).float()), fp.pack(counts > 1))


@pytest.mark.slow
def test_more_than_2_to_the_31_pairs(device):
    count = 70_000
    packed = torch.randint(256, (count, 8), dtype=torch.uint8, device=device)
    packed[-1] = packed[-2]
    scores, indices = fp.top_k(packed, packed, 3)
    assert_equal((scores[-40:], indices[-40:]), tuple(fp.top_k(packed[-40:], packed, 3)))
    found = fp.within(packed, None, 1)
    assert found.indices.tolist() == [count - 1, count - 2]
    assert found.offsets[-3:].tolist() == [0, 1, 2]


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_targets_are_streamed_from_host_memory(pinned, monkeypatch):
    monkeypatch.setattr(_streaming, "PIECE_BYTES", 21 * 700)
    a, b = make_sets(40, 5000, 166, "cpu")
    b = b.pin_memory() if pinned else b
    check_all(a.cuda(), b, k=900)
    check_all(a.cuda(), b[:0])
    check_top_k(a.cuda(), b, 3, threshold=0.5, metric="dice")
    with pytest.raises(ValueError, match="same device, or in host memory"):
        fp.top_k(a, b.cuda(), 1)


@pytest.mark.cuda
def test_both_devices_agree_at_scale():
    a, b = make_sets(300, 200_000, 1021, "cpu", density=0.03, families=500)
    for search, limit in ((fp.top_k, 100), (fp.within, 0.7)):
        found = search(a.cuda(), b.cuda(), limit)
        assert_equal([each.cpu() for each in found], list(search(a, b, limit)))


def test_top_k_and_pairwise_compile(device):
    a, b = make_sets(5, 50, 64, device)
    for op, more in (
        ("fingerprint_top_k", (3, 0.0, -1)),
        ("fingerprint_scores", (0.0,)),
        ("fingerprint_scores", (0.0, [2.0, 1.0, 1.0])),
    ):
        checked = torch.library.opcheck(getattr(torch.ops.foldnorm, op).default, (a, b, *more))
        assert set(checked.values()) == {"SUCCESS"}
    for wrong in ([], [0.0, 1.0, 1.0], [1.0, 0.0, 0.0], [1.0, float("nan"), 1.0]):
        with pytest.raises(RuntimeError, match=r"foldnorm: .*weight"):
            torch.ops.foldnorm.fingerprint_scores(a, b, 0.0, wrong)


def test_a_result_too_large_is_refused(device, monkeypatch):
    many = torch.ones(1, 1, dtype=torch.uint8, device=device).expand(10**7, 1)
    with pytest.raises(fp.ResultTooLargeError, match=r"10,000,000 x 10,000,000 scores.*top_k"):
        fp.pairwise(many)
    with pytest.raises(MemoryError, match="lower k"):
        fp.top_k(many, many, 10**6)
    monkeypatch.setattr(_memory, "free_bytes", lambda _: 100 << 20)
    with pytest.raises(fp.ResultTooLargeError, match="top_k, a higher threshold"):
        fp.within(many[:3000], many[:3000], 0.5)


BYTES = torch.zeros(2, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fp.pairwise(BYTES + 0.5), r"a has the value 0.5.*pairwise_counts"),
        (lambda: fp.unpack(BYTES.bool(), 8), r"must be packed .* got torch.bool.*pack\(\)"),
        (lambda: fp.pairwise(BYTES, metric="cosine"), "metric is 'cosine', but must be"),
        (lambda: fp.Tversky(-1, 1), "alpha is -1.0"),
        (lambda: fp.Tversky(1, float("nan")), "beta is nan"),
        (lambda: fp.Tversky(0, 0), "both 0"),
        (lambda: fp.top_k(BYTES, BYTES, 1, threshold=2), "threshold is 2.0"),
        (lambda: fp.pairwise(BYTES, BYTES[:, :3]), "a has 4 bytes .* b has 3"),
        (lambda: fp.pairwise(BYTES[0]), r"shape \[4\]"),
        (lambda: fp.pairwise(BYTES[:, :0]), "has 0 bits"),
        (lambda: fp.pairwise(BYTES.repeat(1, 513)), "16416 bits, but must have 1 to 16384"),
        (lambda: fp.pairwise((BYTES + 2).to_sparse()), "a has the value 2"),
        (lambda: fp.pairwise("file.fps"), "must be a tensor or an array, got str"),
        (lambda: fp.top_k(BYTES, BYTES.to("meta"), 1), "is on cpu and targets is on meta"),
        (lambda: fp.top_k(BYTES, BYTES, -1), "k is -1"),
        (lambda: fp.top_k(BYTES, BYTES, 0.7), "k must be an integer"),
        (lambda: fp.top_k(BYTES, BYTES, 1, empty=float("nan")), "NaN"),
        (lambda: fp.within(BYTES, BYTES, 70), "threshold is 70.0, but must be from 0 to 1"),
        (lambda: fp.within(BYTES, BYTES, float("nan")), "threshold is nan"),
        (lambda: fp.within(BYTES, BYTES, "0.7"), "threshold must be a number"),
        (lambda: fp.unpack(BYTES, 33), "num_bits is 33"),
        (lambda: fp.pack(1), "single number"),
    ],
)
def test_wrong_use_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
