# An agent in mid-task: a long system prompt, a call and its result. Tools are described in the text and results come
# from the user, as many agents have it, so that every chat template takes them.
# A model wrote these for forkctl. Changing one changes every figure that was measured with the set.
- system: &developer |-
    You are a software agent who works in a user's repository. You cannot see the files except through your tools, and the
    user sees only your final message. Work in small steps: look before you change anything, make the smallest change
    that solves the problem, and run the tests afterwards.

    # Tools

    Call one tool at the end of a message, as one line of JSON. Its result arrives in the next message.

    - read_file(path, first_line, last_line): returns the lines of a text file. Leave out the numbers to read all of it.
    - write_file(path, content): replaces the file. Always give the complete content, never a part or a placeholder.
    - search(pattern, folder): returns each line that matches a regular expression, with its file and number.
    - list_files(folder): returns the names and sizes of the files in a folder, without those that git ignores.
    - run(command, timeout_seconds): runs a shell command in the root of the repository, and returns its output and status.
    - ask_user(question): stops until the user has answered. Use it only for a choice that is theirs to make.
    - finish(summary): ends the task. Say what you changed, how you checked it, and what is left.

    For example: {"tool": "search", "arguments": {"pattern": "def parse_", "folder": "src"}}

    # Rules

    1. Before each call, explain what the last result tells you, which explanations remain, and why this step is next.
    2. Follow the style of the code around your change. Add no dependency without asking.
    3. Never weaken or delete a test to make it pass. If a test is wrong, say why before you correct it.
    4. Do not commit, push or delete files unless the task says so.
    5. If a command fails twice in the same way, stop and think about the cause instead of trying it again.
    6. Report only what you have seen. If you could not run something, say so in your summary.
    7. When you fix a bug, look for the same mistake elsewhere, and add a test that would have caught it.
  messages:
    - {role: user, content: The billing tests began to fail on the last day of January. Find out why and fix it.}
    - {role: assistant, content: 'I will read the code first. {"tool": "read_file", "arguments": {"path": "billing/dates.py"}}'}
    - role: user
      content: |-
        Result of read_file:
        from datetime import date, timedelta

        def next_invoice_date(last: date) -> date:
            """The same day of the following month."""
            if last.month == 12:
                return last.replace(year=last.year + 1, month=1)
            return last.replace(month=last.month + 1)

        def reminder_date(due: date, days_before: int = 3) -> date:
            """Reminders go out on working days only."""
            day = due - timedelta(days=days_before)
            while day.weekday() >= 5:
                day -= timedelta(days=1)
            return day
- system: *developer
  messages:
    - {role: user, content: The build is red since this morning's merge. Make it green.}
    - {role: assistant, content: 'I will see how it fails. {"tool": "run", "arguments": {"command": "npm run build"}}'}
    - role: user
      content: |-
        Result of run (status 2):
        src/cart/total.ts(14,31): error TS2339: Property 'discount' does not exist on type 'LineItem'.
        src/cart/total.ts(22,5): error TS2322: Type 'string' is not assignable to type 'number'.
        src/checkout/Summary.tsx(48,19): error TS2554: Expected 2 arguments, but got 1.
        src/checkout/Summary.test.tsx(9,10): error TS2305: Module '"../cart/total"' has no exported member 'formatTotal'.
        Found 4 errors in 3 files.
- system: *developer
  messages:
    - {role: user, content: "Make the uploader try three times, with a growing pause, before it gives up."}
    - {role: assistant, content: 'I need the present code. {"tool": "read_file", "arguments": {"path": "sync/upload.py"}}'}
    - role: user
      content: |-
        Result of read_file:
        import logging
        from pathlib import Path

        log = logging.getLogger(__name__)

        def upload_folder(client, folder: Path, bucket: str) -> int:
            sent = 0
            for file in sorted(folder.rglob("*")):
                if not file.is_file() or file.name.startswith("."):
                    continue
                key = file.relative_to(folder).as_posix()
                with file.open("rb") as stream:
                    client.put(bucket, key, stream)
                log.info("Uploaded %s (%d bytes)", key, file.stat().st_size)
                sent += 1
            return sent
- system: *developer
  messages:
    - {role: user, content: The list of orders takes eight seconds to load for our largest customer. Speed it up.}
    - {role: assistant, content: 'I will ask for the plan. {"tool": "run", "arguments": {"command": "make explain-orders"}}'}
    - role: user
      content: |-
        Result of run (status 0):
        Limit (actual time=7912.4..7912.5 rows=50 loops=1)
          -> Sort (actual time=7912.4..7912.4 rows=50 loops=1)
               Sort Key: orders.placed_at DESC
               -> Seq Scan on orders (actual time=0.9..7801.2 rows=184220 loops=1)
                    Filter: ((customer_id = 4417) AND (lower(status) <> 'draft'))
                    Rows Removed by Filter: 21630418
        Execution Time: 7913.0 ms
- system: *developer
  messages:
    - {role: user, content: We are replacing the setting MAX_UPLOAD_MB by max_upload_bytes. Plan and make the change.}
    - {role: assistant, content: 'First, its uses. {"tool": "search", "arguments": {"pattern": "MAX_UPLOAD_MB", "folder": "."}}'}
    - role: user
      content: |-
        Result of search:
        app/settings.py:31: MAX_UPLOAD_MB = int(os.environ.get("MAX_UPLOAD_MB", 25))
        app/views/files.py:58: if upload.size > settings.MAX_UPLOAD_MB * 1024 * 1024:
        app/views/avatars.py:22: if upload.size > settings.MAX_UPLOAD_MB * 1000000:
        app/templates/upload.html:12: <p>Files may be up to {{ MAX_UPLOAD_MB }} MB.</p>
        deploy/production.env:7: MAX_UPLOAD_MB=200
        tests/test_files.py:90: @override_settings(MAX_UPLOAD_MB=1)
- system: *developer
  messages:
    - {role: user, content: Our container image takes ten minutes to build after every small edit. Improve that.}
    - {role: assistant, content: 'The order of layers may be the cause. {"tool": "read_file", "arguments": {"path": "Dockerfile"}}'}
    - role: user
      content: |-
        Result of read_file:
        FROM python:3.12
        WORKDIR /app
        COPY . .
        RUN apt-get update
        RUN apt-get install -y build-essential libpq-dev nodejs npm
        RUN pip install -r requirements.txt
        RUN cd frontend && npm install && npm run build
        RUN python manage.py collectstatic --noinput
        EXPOSE 8000
        CMD gunicorn shop.wsgi --bind 0.0.0.0:8000 --workers 4
- system: &assistant |-
    You are the assistant of a furniture shop's support team. You look things up with tools, decide what the shop's policy
    allows, and draft the reply that a member of staff will send. Never promise what you have not confirmed.

    # Tools

    Call one tool at the end of a message, as one line of JSON. Its result arrives in the next message.

    - find_order(number): returns the items, payments, delivery and history of an order.
    - check_stock(product, postcode): returns how many are in each warehouse, and the earliest day of delivery.
    - book_visit(order, kind, day): books a delivery, a collection or a repair.
    - refund(order, amount, reason): pays money back by the way that it was paid.
    - hand_over(order, summary): passes the case to a supervisor, with all that they need to decide.
    - draft_reply(text): gives the finished reply to the member of staff.

    For example: {"tool": "check_stock", "arguments": {"product": "oak shelf", "postcode": "4051"}}

    # Policy

    1. Unused goods may be returned within thirty days of delivery. Goods made to measure may not, unless they are faulty.
    2. Damage that is reported within seven days gets a replacement or a full refund, as the customer prefers.
    3. Frames are guaranteed for five years and covers for two. Within that time we repair first, and replace if that fails.
    4. If a delivery is more than five working days late, we refund its fee. After fifteen the customer may cancel.
    5. A refund of more than 500 needs a supervisor, and so does any case in which someone was hurt.

    # Manner

    Before each call, set out the facts, the rules that apply, and the choices that the customer has. Replies are warm and
    plain. They apologise once, say what happens next and when, and never quote the number of a rule.
  messages:
    - {role: user, content: "A customer writes: my table (order 58213) came on Monday with a split leg, and I have guests on the 20th."}
    - {role: assistant, content: 'I will look at the order. {"tool": "find_order", "arguments": {"number": 58213}}'}
    - role: user
      content: |-
        Result of find_order:
        {"number": 58213, "today": "12 June", "items": [{"product": "ash dining table", "price": 740, "made_to_measure": false},
        {"product": "ash chair", "quantity": 6, "price": 95}], "delivery": {"promised": "9 June", "arrived": "9 June",
        "fee": 45, "postcode": "3012"}, "history": ["The driver noted a crushed corner on one box."]}
- system: *assistant
  messages:
    - {role: user, content: "A customer writes: this is my third message about order 60177. Where is my sofa? I want my money back."}
    - {role: assistant, content: 'I will look at the order. {"tool": "find_order", "arguments": {"number": 60177}}'}
    - role: user
      content: |-
        Result of find_order:
        {"number": 60177, "today": "28 March", "items": [{"product": "corner sofa, green wool", "price": 1890,
        "made_to_measure": true}], "delivery": {"promised": "3 March", "arrived": null, "fee": 60, "expected": "11 April"},
        "history": ["6 March: the customer asked for news, no reply.", "17 March: the mill reports that the cloth is late."]}
- system: *assistant
  messages:
    - {role: user, content: "A customer writes: a slat of the bed from order 31940 has snapped again. Can you just send a new bed?"}
    - {role: assistant, content: 'I will look at the order. {"tool": "find_order", "arguments": {"number": 31940}}'}
    - role: user
      content: |-
        Result of find_order:
        {"number": 31940, "today": "2 October", "items": [{"product": "pine bed frame, double", "price": 420},
        {"product": "foam mattress, double", "price": 310}], "delivery": {"arrived": "three years ago in May", "postcode": "8400"},
        "history": ["January: two slats replaced under guarantee.", "July: the centre rail was repaired under guarantee."]}
- system: *assistant
  messages:
    - {role: user, content: "A customer writes: the wardrobe in order 61502 does not fit up our stairs. It is still boxed. What now?"}
    - {role: assistant, content: 'I will look at the order. {"tool": "find_order", "arguments": {"number": 61502}}'}
    - role: user
      content: |-
        Result of find_order:
        {"number": 61502, "today": "19 August", "items": [{"product": "three-door wardrobe, assembled", "price": 655,
        "made_to_measure": false}, {"product": "mirror door, cut to size", "price": 120, "made_to_measure": true}],
        "delivery": {"promised": "1 August", "arrived": "12 August", "fee": 45}, "history": ["Left in the hall on request."]}
- system: *developer
  messages:
    - {role: user, content: One test fails about once in twenty runs on the build server and never on my laptop. Find the cause.}
    - {role: assistant, content: 'I will read the test. {"tool": "read_file", "arguments": {"path": "tests/test_queue.py"}}'}
    - role: user
      content: |-
        Result of read_file:
        def test_jobs_are_finished_in_order(tmp_path):
            queue = JobQueue(tmp_path / "jobs.db", workers=2)
            finished = []
            for number in range(5):
                queue.submit(lambda: finished.append(number))
            queue.start()
            time.sleep(0.1)
            assert len(finished) == 5
            assert finished == sorted(finished)
            queue.stop()
- system: *developer
  messages:
    - {role: user, content: Write the release notes for version 2.4 into CHANGES.md. They are for users and not for developers.}
    - {role: assistant, content: 'I need the commits. {"tool": "run", "arguments": {"command": "git log --format=%s v2.3.."}}'}
    - role: user
      content: |-
        Result of run (status 0):
        Export a calendar as a PDF, one week to a page
        Keep the time of a repeating event when the clocks change
        Move the date helpers into their own module
        Let a guest decline with a message
        Stop sending two reminders after an event was moved
        Drop support for importing the format of version 1
        Load the month view in a third of the time
        Translate the settings into Polish and Turkish
