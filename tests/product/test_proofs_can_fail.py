"""For each claim in the README, a plausible slip in the module fails the proofs that it names."""

import importlib.util
import re
import sys

import pytest
from toys import ROOT

# The claim's first words: what the module has, the slip, a proof, and that proof's arguments.
SLIPS = {
    "Table 1": (
        "(t.f / t.tau - log_total).exp()",
        "(t.f / t.tau - t.log_sum).exp()",  # ε is dropped
        "1_table1:table1_alpha_follows_from_phi_and_psi infonce",
    ),
    "f = 0": (
        "C = min(float(C), 1.0)",
        "C = 1.0",  # the cap is dropped
        "2_dual:eqs_2_and_3_f_zero_gives_scholkopfs_one_class_svm",
    ),
    "Eqs. 6–8": (
        "_rescale(K, f - _pivot(f, C))",
        "_rescale(2 * K, f - _pivot(f, C))",  # the ½ is dropped
        "2_dual:eqs_7_and_8_follow_from_the_lagrangian_of_eq6",
    ),
    "Eq. 12": (
        "rho=-_pivot(",
        "rho=_pivot(",  # the printed sign
        "2_dual:eq12_follows_from_complementary_slackness_with_its_sign_reversed",
    ),
    "Lemma 1": (
        "alpha, solver = _solve_qp(K, f, C, solver)",
        "alpha = np.full(len(f), 1 / len(f))",
        "3_lemma1:lemma1_both_bounds_hold_once_the_second_is_corrected",
    ),
    "Eq. 13": (
        "triplet_values(twin(views), triplets)",
        "triplet_values(twin.eval()(views), triplets)",  # views are uncoupled
        "4_kernel:eq13_matches_finite_differences",
    ),
    "Lemma 2": (
        "    optimiser.zero_grad()\n    f.backward(solution",
        "    f.backward(solution",  # each step repeats the earlier ones
        "5_lemma2:lemma2_the_remainder_stays_bounded_when_the_squared_rates_converge",
    ),
    "A contrastive loss": (
        "alpha = (t.f / t.tau - t.log_sum).exp()",
        "alpha = (-t.f / t.tau - t.log_sum).exp()",
        "7_family:entropy_in_place_of_the_ridge_has_dcl_as_its_maximum",
    ),
    "‖Δ − Δ*‖²": (
        "(r - self.lam * (beta + alpha) / 2)",
        "(r - self.lam * beta)",
        "7_family:the_certificate_is_the_squared_error_plus_terms_that_are_never_negative",
    ),
}
CLAIMS = re.findall(
    r"\n\| (.*?) \|.*\(tests/proofs/(.*)\) \|", (ROOT / "README.md").read_text("utf-8")
)


def load(name, path, monkeypatch):
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("claim, file", CLAIMS, ids=[file for _, file in CLAIMS])
def test_a_slip_fails_the_proof_of(claim, file, tmp_path, monkeypatch):
    ((right, wrong, proof),) = (slip for words, slip in SLIPS.items() if claim.startswith(words))
    stem, test, *arguments = re.split("[: ]", proof)
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    assert source.count(right) == 1 and file == f"test_{stem}.py" and len(CLAIMS) == len(SLIPS)
    (tmp_path / "slip.py").write_text(source.replace(right, wrong), "utf-8")
    proofs = load("proofs", ROOT / "tests/proofs" / file, monkeypatch)
    proofs.oc = load("slip", tmp_path / "slip.py", monkeypatch)
    with pytest.raises(AssertionError):
        getattr(proofs, f"test_{test}")(*arguments)
