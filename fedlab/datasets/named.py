"""Public data sets by name, in their published splits."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from fedlab.core import Column, Node, Table, TableSource
from fedlab.data.readers.arff import read_arff
from fedlab.data.readers.arrays import idx_table
from fedlab.data.readers.mulan import read_label_names

from .downloads import cache_folder, fetch

_MULAN = (
    "https://raw.githubusercontent.com/tsoumakas/mulan/"
    "43f6389095ad71984264db4387a8074b22bc7d4a/data/multi-label"
)


class Named(TableSource):
    folder: ClassVar[str]
    address: ClassVar[str]
    checksums: ClassVar[dict[str, str]]
    """The SHA-256 of each file's unpacked content."""
    installed: ClassVar[tuple[Path, ...]] = ()
    """Where a system package puts the files."""

    mirror: str | None = Field(None, pattern=r"^https?://")
    """The address of a folder to download the files from, in place of their usual home."""

    def files(self) -> list[Path]:
        folders = [cache_folder() / self.folder, *self.installed]
        home = (self.mirror or self.address).rstrip("/")
        return [fetch(f"{home}/{name}", sha256, folders) for name, sha256 in self.checksums.items()]


class Mulan(Named):
    def tables(self, node: Node) -> tuple[Table, Table]:
        *files, label_file = self.files()
        labels = read_label_names(label_file)
        train, test = (replace(read_arff(file), labels=labels) for file in files)
        return train, test


class Bibtex(Mulan):
    """7,395 BibTeX entries with 159 tags (Katakis, Tsoumakas and Vlahavas 2008)."""

    folder = "bibtex"
    address = f"{_MULAN}/bibtex"
    checksums: ClassVar[dict[str, str]] = {
        "bibtex-train.arff": "8dcc9de6e0b2cebaec8c1f4fac78431adeeb73cfd3ab879b530a66d366e59174",
        "bibtex-test.arff": "9b03329cde64d3f994bdf7fbbac3f3b10fe185c311cb9ae725475f59c7f3f922",
        "bibtex.xml": "08fe20013c1e75dcf1888c185f5187c95e76495b8518ce289b4d3afce38d1232",
    }


class Delicious(Mulan):
    """16,105 web pages with 983 tags (Tsoumakas, Katakis and Vlahavas 2008)."""

    folder = "delicious"
    address = f"{_MULAN}/delicious"
    checksums: ClassVar[dict[str, str]] = {
        "delicious-train.arff": "030186cdb542ebdd32052fcdbb1ebe30115b3a22518c1b4b198c45eb827aebe1",
        "delicious-test.arff": "2dfb01723a819914b0ca83361177ed413ce3f2169851d9f228d4692915d63944",
        "delicious.xml": "4e0c0f93c7d86a39b9fca4aaefaa00e9428f2c80277732dfbf03ca48e2c14da2",
    }


class FashionMNIST(Named):
    """70,000 images of clothes, 28 × 28 pixels in 10 classes (Xiao, Rasul and Vollgraf 2017)."""

    folder = "fashion-mnist"
    address = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
    installed = (Path("/usr/share/datasets/fashion-mnist"),)
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
        ),
        "train-labels-idx1-ubyte.gz": (
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"
        ),
        "t10k-images-idx3-ubyte.gz": (
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"
        ),
        "t10k-labels-idx1-ubyte.gz": (
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"
        ),
    }

    def tables(self, node: Node) -> tuple[Table, Table]:
        names = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
        columns, files = [Column("label", tuple(names.split(",")), declared=True)], self.files()
        train, test = (
            replace(idx_table(*pair), columns=columns) for pair in (files[:2], files[2:])
        )
        return train, test
