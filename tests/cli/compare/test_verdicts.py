"""`foldnorm compare`: wrong solutions fail, and right ones pass."""

import pytest
import torch

from cli.compare.sources import (
    BATCH_NORM,
    BIAS,
    LAYER_NORM,
    STATISTICS,
    WEIGHT,
    assert_match,
    assert_mismatch,
    assert_refused,
    both,
    cases,
)


def remembering(key):
    return both(
        "self.ln(x)",
        f"self.seen.setdefault({key}, self.ln(x)).clone()",
        LAYER_NORM + "\nself.seen = {}",
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    cases(
        no_parameters=(both("self.ln(x)", "F.layer_norm(x, [32])", LAYER_NORM), "ignores one"),
        no_bias=(both("self.ln(x)", "F.layer_norm(x, [32], self.ln.weight)", LAYER_NORM), "output"),
        first_result=(remembering("0"), "output differs"),
        result_by_shape=(remembering("x.shape"), "output differs"),
        result_by_address=(remembering("x.data_ptr()"), "output differs"),
        result_by_version=(remembering("(id(x), x._version, self.ln.bias._version)"), "differs"),
        first_result_of_fixed_inputs=(
            both("x.exp()", "vars(self).setdefault('y', x.exp())", inputs="torch.ones(8)"),
            "output differs",
        ),
        old_weight=(
            both("x * self.weight", "x * vars(self).setdefault('w', self.weight + 0)", WEIGHT),
            "old copy",
        ),
        input_overwritten=(both("x.relu()", "x.relu_()"), "changes input[0]"),
        input_used_as_scratch=(both("x + 1", "y = x + 1\nx.data.zero_()\ny"), "changes input[0]"),
        input_not_updated=(both("x.relu_()", "x.relu()"), "Model changes input[0]"),
        weight_overwritten=(
            both("x * self.weight", "y = x * self.weight\nself.weight.data.zero_()\ny", WEIGHT),
            "changes weight",
        ),
        statistics_left_alone=(
            both(
                "self.bn(x)",
                "F.batch_norm(x, None, None, self.bn.weight, self.bn.bias, True)",
                BATCH_NORM,
            ),
            "Model changes bn.running_mean",
        ),
        wrong_momentum=(
            both("self.bn(x)", "self.bn(x)", BATCH_NORM, BATCH_NORM + "\nself.bn.momentum = 0.2"),
            "bn.running_mean differs",
        ),
        one_output_buffer=(
            both("x + 1", "torch.add(x, 1, out=vars(self).setdefault('y', x + 0))"),
            "overwrites the output",
        ),
        keys_swapped=(both("{'a': x, 'b': -x}", "{'b': x, 'a': -x}"), "output['a'] differs"),
        key_renamed=(both("{'a': x}", "{'b': x}"), "ModelNew output['b']"),
        nesting=(both("x, (x, x)", "(x, x), x"), "Model returns"),
        none_moved=(both("x, None", "None, x"), "Model returns"),
        none=(both("x", "None"), "ModelNew nothing"),
        no_tensor=(both("x", "object()"), "ModelNew's is"),
        shape=(both("x", "x[None]"), "[1, 4, 32]"),
        dtype=(both("x", "x.double()"), "float64"),
        zero_for_tiny=(both("x * 1e-9", "x * 0"), "output differs"),
        one_percent=(both("x + 10", "x + 10.1"), "output differs"),
        one_element=(both("x + 1", "y = x + 1\ny[-1, -1] += 0.02\ny"), "1 of 128"),
        beside_a_mask=(
            both("x.masked_fill(x > 1, -1e9)", "(1.1 * x).masked_fill(x > 1, -1e9)"),
            "output differs",
        ),
        nan=(both("x", "x * torch.nan"), "NaN"),
        nan_hidden=(both("x.log()", "x.log().nan_to_num()"), "NaN"),
        infinity_of_the_other_sign=(both("x / (x > 0)", "x.abs() / (x > 0)"), "infinity"),
        index_off_by_one=(both("x.argmax(1) + 5000", "x.argmax(1) + 5001"), "output differs"),
        large_integer=(both("x.long() + 2**60", "x.long() + 2**60 + 1"), "output differs"),
        float64_in_float32=(
            both("x.exp()", "x.float().exp().double()", inputs="torch.randn(64).double()"),
            "output differs",
        ),
        bfloat16_by_a_tenth=(
            both("x @ x.T", "x @ x.T * 1.1", inputs="torch.randn(32, 64).bfloat16()"),
            "output differs",
        ),
        strides_ignored=(
            both("x + 1", "x.as_strided((4, 8), (8, 1)) + 1", inputs="torch.randn(4, 16)[:, ::2]"),
            "output differs",
        ),
        mask_ignored=(
            both(
                "x * (m == 1)", "x + 0", inputs="torch.randn(9, 9), torch.eye(9)", arguments="x, m"
            ),
            "output differs",
        ),
        one_pass_variance=(
            both(
                "x.var(1, correction=0)",
                "(x * x).mean(1) - x.mean(1) ** 2",
                inputs="100 + torch.randn(8, 64) / 100",
            ),
            "output differs",
        ),
    ),
)
def test_a_wrong_solution_fails(judge, source, cause):
    assert_mismatch(judge(source), cause)


@pytest.mark.parametrize(
    ("source", "name"),
    cases(
        by_one_percent=(
            both("x.sin()", "with_backward(torch.sin, lambda g, x: 1.01 * g * x.cos())(x)"),
            "input[0]",
        ),
        right_under_a_sum=(
            both("x.softmax(1)", "with_backward(lambda x: x.softmax(1), lambda g, x: 0 * g)(x)"),
            "input[0]",
        ),
        mean_detached=(both("x - x.mean()", "x - x.mean().detach()"), "input[0]"),
        weight_detached=(both("x * self.weight", "x * self.weight.detach()", WEIGHT), "weight"),
        weight_not_detached=(both("x * self.weight.detach()", "x * self.weight", WEIGHT), "weight"),
        nan=(both("x + 1", "with_backward(lambda x: x + 1, lambda g, x: g / 0)(x)"), "input[0]"),
        leak_at_a_kink=(
            both(
                "x.relu()",
                "with_backward(torch.relu, lambda g, x: g * (x > -0.01))(x)",
                inputs="torch.randn(64, 64)",
            ),
            "input[0]",
        ),
        of_the_first_call=(
            both(
                "x.sin()",
                "with_backward(torch.sin, lambda g, x: g * vars(self).setdefault('c', x.cos()))(x)",
            ),
            "input[0]",
        ),
        of_a_table=(
            both(
                "self.weight[x]",
                "self.weight[x] * 2 - self.weight[x].detach()",
                WEIGHT,
                inputs="torch.randint(32, [8])",
            ),
            "weight",
        ),
    ),
)
def test_a_wrong_gradient_fails(judge, source, name):
    assert_mismatch(judge(source), f"the gradient of {name} differs", "--forward-only")
    assert_match(judge(source, "--forward-only"), "not judged")


@pytest.mark.parametrize(
    "forward",
    cases(
        detached="self.out(self.ln(x).detach()).detach()",
        between_layers="self.out(self.ln(x).detach())",
        through_numpy="self.out(torch.from_numpy(self.ln(x).cpu().numpy()).to(x))",
        function="class Kernel(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda context, x: x + 0)\n"
        "self.out(Kernel.apply(self.ln(x)))",
        custom_operator="self.out(copy(self.ln(x)))",
    ),
)
def test_a_solution_without_a_backward_is_judged_forward(judge, forward):
    if "numpy" in forward:
        pytest.importorskip("numpy")
    source = both("self.out(self.ln(x))", forward, LAYER_NORM + "\nself.out = nn.Linear(32, 3)")
    if "copy(" in forward:
        source += "@torch.library.custom_op('compared::copy', mutates_args=())\n"
        source += "def copy(x: torch.Tensor) -> torch.Tensor: return x.clone()\n"
    assert_match(judge(source), "only the forward pass: ModelNew has no backward")


def test_a_backward_that_fails_is_no_match(judge):
    broken = "with_backward(torch.sin, lambda g, x: g @ g)(x)"
    assert_refused(judge(both("x.sin()", broken)), "cannot be multiplied")


def test_a_file_can_mark_the_inputs_that_need_gradients(judge):
    def source(marks):
        inputs = f"torch.randn(8, {marks}), torch.randn(8)"
        return both("x * y", "x * y.detach()", inputs=inputs, arguments="x, y")

    assert_mismatch(judge(source("")), "input[1]")
    assert_match(judge(source("requires_grad=True")), "agree")


CONVOLUTION = "self.conv = nn.Conv2d(8, 8, 3)"
CONVOLVED = "in_float64(F.conv2d, x, self.conv.weight, self.conv.bias)"
IMAGES = "torch.randn(4, 8, 16, 16)"


@pytest.mark.parametrize(
    "source",
    cases(
        own_norm=both(
            "self.a(x)",
            "self.b(x)",
            "self.a = nn.LayerNorm(32)",
            "self.b = foldnorm.nn.LayerNorm(32)",
        ),
        product_near_zero=both(
            "x @ x.T", "in_float64(torch.mm, x, x.T)", inputs="torch.randn(300, 200)"
        ),
        convolution=both("self.conv(x)", CONVOLVED, CONVOLUTION, inputs=IMAGES),
        gelu_tail=both("F.gelu(3 * x)", "in_float64(F.gelu, 3 * x)", inputs=IMAGES),
        tiny=both("x * 1e-9", "x / 1e9"),
        huge=both("x.cumsum(1) * 1e30", "(x * 1e30).cumsum(1)"),
        float16=both(
            "x.softmax(1)", "x.exp() / x.exp().sum(1, True)", inputs="torch.randn(4, 32).half()"
        ),
        bfloat16=both("x * x.sigmoid()", "F.silu(x)", inputs=IMAGES + ".bfloat16()"),
        float64=both(
            "x.logsumexp(1)", "x.exp().sum(1).log()", inputs="torch.randn(4, 32).double()"
        ),
        complex=both("torch.fft.fft(x)", "torch.fft.fft(x.double()).cfloat()"),
        integers=both(
            "self.weight[x]", "self.weight.take(x)", WEIGHT, inputs="torch.randint(32, [9])"
        ),
        float16_sums=both(
            "self.ln(x)",
            "in_float64(lambda x, *own: F.layer_norm(x, [32], *own), x, *self.parameters())",
            LAYER_NORM + ".half()",
            inputs="torch.randn(8192, 32).half()",
        ),
        dropout=both("F.dropout(x)", "F.dropout(x * 2) / 2"),
        python_random=both(
            "import random\nx + random.random()", "import random\nrandom.random() + x"
        ),
        nan_and_infinity=both("x.log(), x / (x > 0)", "x.log(), x / (x > 0)"),
        root_at_zero=both("(x * (x > 0)).sqrt()", "x.clamp(1e-30).sqrt() * (x > 0)"),
        both_in_place=both("x.relu_()", "x.clamp_(0)"),
        view_of_the_input=both("x.T.clone()", "x.T"),
        keys_in_another_order=both("{'a': x, 'b': -x}", "{'b': -x, 'a': x}"),
        list_for_tuple=both("x, None, 3, 'sum'", "[x, None, 3, 'sum']"),
        number_among_inputs=both("x + n", "n + x", inputs="torch.randn(4), 10.0", arguments="x, n"),
        one_input_twice=both(
            "x * y", "x * x if x is y else y * x", inputs="*[torch.randn(4)] * 2", arguments="x, y"
        ),
        broadcast_input=both("x + 1", "1 + x", inputs="torch.randn(4).expand(3, 4)"),
        shapes_that_vary=both("x + 1", "1 + x", inputs="torch.randn(torch.randint(1, 99, []))"),
        mask_built_in=both(
            "x * self.mask",
            "x.tril()",
            "self.register_buffer('mask', torch.ones(4, 32).tril())",
            "",
        ),
        waits_for_the_device=both("x + 1", "x + 1 + 0 * x.sum().item()"),
    ),
)
def test_a_right_solution_passes(judge, source):
    assert_match(judge(source), "gradients    agree")


@pytest.mark.parametrize(
    ("source", "noisy"),
    cases(
        bias_before_a_norm=(
            both(
                "F.instance_norm(self.conv(x))",
                f"F.instance_norm({CONVOLVED})",
                CONVOLUTION,
                inputs=IMAGES,
            ),
            "the gradient of conv.bias",
        ),
        bias_dropped_before_a_norm=(
            both(
                "F.instance_norm(self.conv(x))",
                "F.instance_norm(F.conv2d(x, self.conv.weight))",
                CONVOLUTION,
                inputs=IMAGES,
            ),
            "the gradient of conv.bias",
        ),
        output_that_cancels=(
            both(
                "F.layer_norm(x, [32]).mean(1)",
                "in_float64(lambda x: F.layer_norm(x, [32]).mean(1), x)",
            ),
            "output",
        ),
        # Rounding at 1000 puts a few values on the other side of the kink.
        relu=(
            both(
                "(x - 1000.1).relu() + x",
                "in_float64(lambda x: (x - 1000.09997).relu() + x, x)",
                inputs="1000 + torch.rand(99, 999)",
            ),
            "the gradient of input[0]",
        ),
        more_exact=(
            both("x + 1e6 - 1e6", "x + 0", inputs="torch.rand(64) / 100"),
            "output",
        ),
        ties_of_a_maximum=(
            both("x.amax(1)", "x.max(1).values", inputs="torch.randn(512, 64).bfloat16()"),
            "the gradient of input[0]",
        ),
        state_in_an_attribute=(
            both(
                "self.calls += 1\nF.layer_norm(x, [32]).mean(1), x + self.calls",
                "self.calls += 1\n"
                "in_float64(lambda x: F.layer_norm(x, [32]).mean(1), x), x + self.calls",
                "self.calls = 0",
            ),
            "output[0]",
        ),
    ),
)
def test_what_rounding_does_to_the_reference_is_allowed_and_named(judge, source, noisy):
    result = judge(source)
    assert_match(result, "gradients    agree")
    assert noisy in result.out.partition("own rounding:")[2]


def test_noise_excuses_no_real_error(judge):
    cancels = "F.layer_norm(x, [32]).mean(1)"
    assert_mismatch(judge(both(cancels, f"{cancels} + 1e-4")))


def test_tf32_is_off_while_judging_and_back_after(judge):
    flags = "assert self.first or not torch.backends.cudnn.allow_tf32\nself.first = False\nx + 1"
    assert torch.backends.cudnn.allow_tf32
    assert_match(judge(both(flags, flags, "self.first = True")), "agree")
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("init", "weight", "bias"),
    cases(
        bias_first=(BIAS + WEIGHT, "weight", "bias"),
        flattened=((BIAS + WEIGHT).replace("self.", "self.ln_"), "ln_weight", "ln_bias"),
        renamed=(
            (BIAS + WEIGHT).replace("bias", "beta").replace("weight", "gamma"),
            "gamma",
            "beta",
        ),
    ),
)
def test_parameters_are_paired_in_any_order(judge, init, weight, bias):
    def source(*names):
        forward = "F.layer_norm(x, [32], self.{}, self.{})".format(*names)
        return both("self.ln(x)", forward, LAYER_NORM, init)

    assert_match(judge(source(weight, bias)))
    assert_mismatch(judge(source(bias, weight)))


def test_ambiguous_parameters_are_refused(judge):
    def source(first, second):
        init = "self.{}, self.{} = nn.LayerNorm(32), nn.LayerNorm(32)"
        forward = "self.{}(self.{}(x))"
        names = (first, second)
        return both(
            forward.format("a", "b"),
            forward.format(*sorted(names)),
            init.format("a", "b"),
            init.format(*names),
        )

    assert_refused(judge(source("c", "d")), "c.weight, d.weight", "a.weight, b.weight", "--pair-in")
    assert_match(judge(source("c", "d"), "--pair-in-order"))
    assert_match(judge(source("b", "a")))
    assert_match(judge(source("c", "a")))


def test_a_copy_of_a_parameter_needs_keep_parameters(judge):
    packed = WEIGHT + "self.register_buffer('packed', self.weight.detach() * 2, persistent=False)"
    source = both("x * self.weight * 2", "x.detach() * self.packed", WEIGHT, packed)
    assert_mismatch(judge(source), "--keep-parameters")
    assert_match(judge(source, "--keep-parameters"))


def batch_norm_solution(training):
    arguments = f"self.running_mean, self.running_var, self.weight, self.bias, {training}"
    return both(
        "self.bn(x)", f"F.batch_norm(x, {arguments})", BATCH_NORM, WEIGHT + BIAS + STATISTICS
    )


def test_a_solution_for_evaluation_is_told_of_eval(judge):
    assert_mismatch(judge(batch_norm_solution(False)), "--eval")
    assert_match(judge(batch_norm_solution(False), "--eval"))
    assert "--eval" not in judge(both("self.bn(x)", "self.bn(x) + 1", BATCH_NORM)).out


def test_eval_draws_the_running_statistics(judge):
    source = both("self.bn(x)", "x * self.weight + self.bias", BATCH_NORM, WEIGHT + BIAS)
    assert_mismatch(judge(source, "--eval"))


def test_a_batch_norm_need_not_count_its_batches(judge):
    assert_match(judge(batch_norm_solution(True)), "agree")


def test_tolerances(judge):
    source = both("x + 10", "x + 10.1")
    assert_match(judge(source, "--rtol", "0.1"), "rtol 0.1")
    assert_match(judge(source + "ATOL = 0.2"), "atol 0.2")
    assert_mismatch(judge(source + "ATOL = 0.2", "--atol", "0"))
    assert_refused(judge(source + "RTOL = 'loose'"), "RTOL is 'loose'")


def test_an_absolute_tolerance_makes_the_test_allclose(judge):
    near_zero = both("x.relu()", "x.relu() + 1e-7")
    assert_match(judge(near_zero))
    assert_mismatch(judge(near_zero, "--atol", "1e-8"))
    assert_mismatch(judge(near_zero, "--rtol", "0"))
    assert_match(judge(both("x * 1e-9", "x * 0"), "--atol", "1e-8", "--forward-only"))


def test_the_seed_sets_the_data(judge):
    source = both("x", "x * 1.5")
    assert judge(source, "--seed", "1") == judge(source, "--seed", "1") != judge(source)
