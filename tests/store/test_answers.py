"""Answers are stored one by one as they come, and packed when their step ends."""

from tests.support.projects import document, flip_a_byte
from tunelathe.files import sha256
from tunelathe.store.answers import StoredAnswers
from tunelathe.store.store import open_store


def answers_for(numbers):
    """Their keys all begin alike, so they share a pack."""
    return {"00" + sha256(b"%d" % number)[2:]: {"text": f"réply\n{number}"} for number in numbers}


def keep(store, answers):
    stored = StoredAnswers(store)
    for key, answer in answers.items():
        stored[key] = answer
    stored.pack()


def read(stored, keys):
    return {key: stored.get(key) for key in keys}


def test_answers_end_up_in_one_file_and_a_reader_follows_a_new_packing(store_url):
    store, first, second = open_store(store_url), answers_for(range(20)), answers_for(range(20, 23))
    keep(store, first)
    reader = StoredAnswers(store)
    assert read(reader, first) == first

    second[next(iter(first))] = {"text": "a newer one"}
    keep(store, second)

    assert len(store.storage.walk("answers")) == 1
    assert read(reader, first | second) == first | second
    assert read(reader, answers_for([99])) == dict.fromkeys(answers_for([99]))


def test_answers_that_a_killed_step_left_are_packed_by_the_next_that_reads_one():
    store, answers = open_store(), answers_for(range(5))
    killed = StoredAnswers(store)
    for key, answer in answers.items():
        killed[key] = answer

    later = StoredAnswers(store)
    later.get(next(iter(answers)))
    later.pack()

    assert (len(store.storage.walk("answers")), read(StoredAnswers(store), answers)) == (1, answers)


def test_a_damaged_pack_is_never_read_and_verify_names_it():
    store, answers = open_store(), answers_for(range(5))
    keep(store, answers)
    assert document("verify")["damaged"] == []
    (pack,) = store.storage.walk("answers")

    flip_a_byte(store, pack)

    assert read(StoredAnswers(store), answers) == dict.fromkeys(answers)
    assert [each["name"] for each in document("verify", code=1)["damaged"]] == [pack]
