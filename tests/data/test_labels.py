"""Labels files, as spreadsheets and scripts write them."""

import unicodedata
from pathlib import Path

import pytest

from usmm_lightning.data.listing import list_images


def save_images(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()


def get_labels(text, class_count=1000, encoding="utf-8", class_names=None):
    Path("labels.csv").write_bytes(text.encode(encoding))
    listing = list_images(Path("data"), class_count, Path("labels.csv"), class_names=class_names)
    return {record.name: record.label for record in listing.records}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("filename,label\na.png,3\né b.png,7\n", "utf-8"),
        ("My labels\r\n\r\nLabel;File Name\r\n3;a.png\r\n;\r\n7,0;é b.png\r\n", "cp1252"),
        ('"FILENAME"\t"label"\n .\\A.PNG \t3.0\né b.png\t7', "utf-16"),
        (unicodedata.normalize("NFD", ",filename,label\n0,a.png,3.000000e+00\n1,é b.png,7\n"), "utf-8-sig"),
        ("ImageId,URL,TrueLabel,TargetClass\na,x,4,1\né b,y,8,1000\n", "utf-8"),
        ("filename,label\na.png,\uff13\né b.png,7\n", "utf-8"),
        ("filename,label\na.png,n01491361\né b.png,n01514668\n", "utf-8"),
    ],
)
def test_labels_files(text, encoding):
    save_images("a.png", "é b.png")
    assert get_labels(text=text, encoding=encoding) == {"a.png": 3, "é b.png": 7}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x/a.png,1\nx/missing.png,2", "line 3: there is no image 'x/missing.png'"),
        ("x/a.png,1\nX/A.png,1", "line 3: X/A.png is listed twice"),
        ("x/a.png,1000", "line 2: .* out of range"),
        ("x/a.png,-1", "line 2: the label '-1'"),
        ("x/a.png,2.5", "line 2: the label '2.5'"),
        ("x/a.png,", "line 2: the label ''"),
        ("a.png,1", "could be x/a.png or y/a.png"),
        ("x/b.png,1", "no image 'x/b.png'"),
        ("", "lists no images"),
    ],
)
def test_bad_rows_are_named(rows, message):
    save_images("x/a.png", "y/a.png", "y/b.png")
    with pytest.raises(ValueError, match=message):
        get_labels(text=f"filename,label\n{rows}")


@pytest.mark.parametrize("last_row", ["Total,10", "TOTAL,", "Grand Total,2\n,", "filename,label"])
def test_summary_rows_and_repeated_headers_are_not_data(last_row):
    save_images("a.png", "b.png", "total.png")
    assert get_labels(f"filename,label\na.png,3\nb.png,7\n{last_row}") == {"a.png": 3, "b.png": 7}


@pytest.mark.parametrize(
    ("header", "labels", "expected"),
    [
        ("image_id,true_label", (0, 3), (0, 3)),
        ("image_id,true_label", (2, 10), (1, 9)),
        ("ImageId,TrueLabel,TargetClass", (2, 3), (1, 2)),
        ("filename,label", (2, 3), (2, 3)),
    ],
)
def test_the_first_class_index(header, labels, expected):
    save_images("a.png", "b.png")
    assert tuple(get_labels(f"{header}\na,{labels[0]}\nb,{labels[1]}", 10).values()) == expected


@pytest.mark.parametrize("class_count", [10, 1000])
def test_an_ambiguous_first_class_index_is_refused(class_count):
    save_images("a.png", "b.png")
    with pytest.raises(ValueError, match=r"ambiguous.*from 0 or from 1"):
        get_labels("image_id,true_label\na,2\nb,3", class_count)


def test_labels_may_be_the_models_class_names():
    save_images("a.png")
    assert get_labels("filename,label\na.png,cat", 2, class_names=["dog", "cat"]) == {"a.png": 1}


@pytest.mark.parametrize(("class_count", "label"), [(1000, 0), (1001, 1), (11821, 216), (21843, 359)])
def test_a_wordnet_id_follows_the_models_label_set(class_count, label):
    save_images("a.png")
    assert get_labels("filename,label\na.png,n01440764", class_count) == {"a.png": label}


def test_a_wordnet_id_needs_a_known_label_set():
    save_images("a.png")
    with pytest.raises(ValueError, match="line 2: the WordNet id n01440764 is in no known label set of 10 classes"):
        get_labels("filename,label\na.png,n01440764", 10)
    assert get_labels("filename,label\na.png,n01440764", 2, class_names=["other", "n01440764"]) == {"a.png": 1}
