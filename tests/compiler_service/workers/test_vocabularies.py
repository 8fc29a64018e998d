import pickle
from random import Random

from compiler_service.compile.jobs import VOCABULARIES, CompileJob
from compiler_service.workers.vocabularies import SentVocabularies
from guiderail_shared.grammar.source import CompileOptions, Source


def job_with(vocabulary):
    return CompileJob(Source(kind="regex", text="a"), CompileOptions(), vocabulary=vocabulary)


def test_each_job_arrives_with_its_own_vocabulary_however_many_take_turns():
    pool, worker, random = SentVocabularies(), SentVocabularies(), Random(0)
    vocabularies = [None, *(bytes([number]) for number in range(VOCABULARIES + 2))]
    for job in map(job_with, random.choices(vocabularies, k=200)):
        assert worker.unpack(pickle.loads(pickle.dumps(pool.pack(job)))) == job


def test_a_vocabulary_is_sent_once():
    pool, jobs = SentVocabularies(), [job_with(letter * 100_000) for letter in (b"a", b"b")]
    assert [len(pickle.dumps(pool.pack(job))) > 100_000 for job in jobs * 2] == [True, True, False, False]
