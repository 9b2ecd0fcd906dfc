"""Small files for the readers and the commands."""

PLAIN = "#FPS1\n#num_bits=15\n#type=Test/1 a=b\n514c\tβ-one\n0001\tname two\tmore\nff7f\t3\n"
MOLECULES = {
    "aspirin": "CC(=O)Oc1ccccc1C(=O)O",
    "salicylic acid": "O=C(O)c1ccccc1O",
    "1,3,7-trimethylxanthine": "Cn1c(=O)c2c(ncn2C)n(C)c1=O",
    "β-alanine": "NCCC(=O)O",
    "007": "N#CC",
}


def writer(folder):
    def write(content, name="some file.fps"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


def as_smiles(line="{1} {0}\n"):
    return "".join(line.format(*each) for each in MOLECULES.items())


def as_fps(packed, prefix, header=""):
    return header + "".join(
        f"{bytes(row).hex()}\t{prefix}{i}\n" for i, row in enumerate(packed.tolist())
    )
