"""Morgan fingerprints of molecules, which RDKit makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing import current_process
from typing import Any

import torch

from foldnorm.fingerprints._forms import check_length
from foldnorm.fingerprints._scoring import as_count

_MOST_RADIUS = 100  # far beyond those in use, and still quick
_MOST_CHARACTERS = 10_000  # of one SMILES. RDKit's time grows faster than a molecule's size.
_BATCH = 250  # molecules: some tens of milliseconds, in which handing them over is lost
# What the #type lines of RDKit's default Morgan fingerprint may say, in chemfp's words.
_NAMES = {"RDKit-Morgan", "RDKit-Morgan/1", "RDKit-Morgan/2"}
_DEFAULTS = "useFeatures=0 useChirality=0 useBondTypes=1"
_LATER_DEFAULTS = (
    "includeChirality=0 includeRingMembership=1 includeRedundantEnvironments=0 countSimulation=0"
)


@dataclass(frozen=True)
class Morgan:
    radius: int
    num_bits: int

    @classmethod
    def checked(cls, radius: Any, num_bits: Any) -> "Morgan":
        if as_count("radius", radius) > _MOST_RADIUS:
            raise ValueError(f"foldnorm: radius is {radius}, but must be 0 to {_MOST_RADIUS}")
        check_length("num_bits", as_count("num_bits", num_bits))
        return cls(int(radius), int(num_bits))

    @classmethod
    def named_by(cls, text: str, num_bits: int) -> "Morgan | None":
        """The one that a #type line means, if `fingerprints` would give its bits."""
        words = set(text.split())
        rest = words - _NAMES - {*f"{_DEFAULTS} {_LATER_DEFAULTS} fpSize={num_bits}".split()}
        radius = rest.pop().removeprefix("radius=") if len(rest) == 1 else ""
        return cls(int(radius), num_bits) if words & _NAMES and radius.isdecimal() else None

    def metadata(self) -> dict[str, str]:
        return {
            "num_bits": str(self.num_bits),
            "type": f"RDKit-Morgan/1 radius={self.radius} fpSize={self.num_bits} {_DEFAULTS}",
            "software": f"RDKit/{rdkit().__version__}",
        }

    def fingerprints(self, molecules: Sequence[Any], workers: int) -> Iterator[bytes | str]:
        """Of each SMILES or Mol in turn its packed bits, or why it has none."""
        rdkit()
        # A pool's own worker may start no processes.
        workers = 0 if current_process().daemon else min(workers, len(molecules) // _BATCH)
        # Processes, since RDKit's parser holds the GIL. Forked, they need no guard around a
        # script's body, and do not import PyTorch again.
        forking: Any = {"num_workers": workers, "multiprocessing_context": "fork"}
        batches: Any = torch.utils.data.DataLoader(
            molecules,  # type: ignore[arg-type]
            _BATCH,
            collate_fn=self._of_batch,
            generator=torch.Generator(torch.get_default_device()),  # not the caller's own
            **(forking if workers > 1 else {}),
        )
        return (each for batch in batches for each in batch)

    def _of_batch(self, molecules: list[Any]) -> list[bytes | str]:
        from rdkit import DataStructs, rdBase
        from rdkit.Chem import rdFingerprintGenerator

        generator = rdFingerprintGenerator.GetMorganGenerator(self.radius, fpSize=self.num_bits)
        with rdBase.BlockLogs():
            return [
                each
                if isinstance(each, str)
                else DataStructs.BitVectToBinaryText(generator.GetFingerprint(each))
                for each in map(molecule_of, molecules)
            ]


def rdkit() -> Any:
    try:
        import rdkit.Chem.rdFingerprintGenerator
    except ImportError as error:
        raise ImportError(f"foldnorm: SMILES need RDKit ({error}): pip install rdkit") from error
    return rdkit


@cache
def _parser() -> tuple[Any, Any, Any]:
    """RDKit's module, its settings, and those that let an impossible molecule through."""
    chem = rdkit().Chem
    whole, unchecked = chem.SmilesParserParams(), chem.SmilesParserParams()
    whole.parseName = unchecked.parseName = unchecked.sanitize = unchecked.removeHs = False
    return chem, whole, unchecked


def molecule_of(smiles: Any) -> Any:
    """A Mol, or why there is none."""
    chem, whole, unchecked = _parser()
    if isinstance(smiles, chem.Mol):
        return smiles
    if not isinstance(smiles, str) or not (smiles := smiles.strip()):
        return "there is no SMILES"
    if len(smiles) > _MOST_CHARACTERS:
        return f"it is longer than the limit of {_MOST_CHARACTERS:,} characters"
    # RDKit would drop the rest in silence, after a space or one of these.
    if not (smiles.isascii() and smiles.isprintable()):
        return "it has a character that SMILES does not use"
    if (molecule := chem.MolFromSmiles(smiles, whole)) is not None:
        return molecule
    molecule = chem.MolFromSmiles(smiles, unchecked)
    problems = [] if molecule is None else chem.DetectChemistryProblems(molecule)
    return problems[0].Message() if problems else "it is not valid SMILES"
