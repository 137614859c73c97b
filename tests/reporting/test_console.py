"""Messages keep their order, and a console that stalls holds nobody up."""

import io
import sys
import threading

from hardy.reporting import console


class Stalled(io.StringIO):
    def __init__(self):
        super().__init__()
        self.entered, self.resumed = threading.Event(), threading.Event()

    def write(self, text):
        self.entered.set()
        self.resumed.wait()
        return super().write(text)


def test_messages_keep_their_place_among_the_users_own(capsys, monkeypatch):
    monkeypatch.setattr(console, "STALL_SECONDS", 60)
    for number in range(50):
        console.say(str(number))
        print("user", file=sys.stderr)
    assert capsys.readouterr().err == "".join(f"hardy: {number}\nuser\n" for number in range(50))


def test_a_stalled_console_gets_its_messages_later_and_a_count_of_those_left_out(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stalled())
    monkeypatch.setattr(console, "MOST_WAITING", 2)
    monkeypatch.setattr(console, "STALL_SECONDS", 0.01)
    console.say("0")
    assert stream.entered.wait(60)
    for number in range(1, 6):
        console.say(str(number))
    assert console.is_blocked()
    stream.resumed.set()
    assert console.stderr.queue.wait(60)
    *messages, note = stream.getvalue().splitlines()
    assert messages == ["hardy: 0", "hardy: 1", "hardy: 2"] and "3 message(s) were left out" in note


def test_hardys_own_threads_do_not_wait_for_the_console_at_all(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stalled())
    monkeypatch.setattr(console, "STALL_SECONDS", 3600)
    (thread := threading.Thread(target=console.say, args=("saved",), daemon=True)).start()
    thread.join(60)
    is_waiting = thread.is_alive()
    stream.resumed.set()
    assert console.stderr.queue.wait(60) and not is_waiting and stream.getvalue() == "hardy: saved\n"


def test_a_message_is_written_where_no_thread_can_start(capsys, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    console.say("still here")
    assert capsys.readouterr().err == "hardy: still here\n"
