# Two sessions of a coding agent, as its log would have them. Each request repeats the history and adds to it. Before
# the last task the agent clears an old result to save room, as agents do, which spoils the cache from there on.
# A model wrote these for forkctl. Changing one changes every figure that was measured with the set.
shared: &shared
  max_tokens: 256
  system: |-
    You are a software agent who works in a user's repository. You cannot see the files except through your tools, and the
    user sees only your final message. Work in small steps: look before you change anything, make the smallest change
    that solves the problem, and run the tests afterwards.

    # Rules

    1. Before each call, explain what the last result tells you, which explanations remain, and why this step is next.
    2. Follow the style of the code around your change. Add no dependency without asking.
    3. Never weaken or delete a test to make it pass. If a test is wrong, say why before you correct it.
    4. Do not commit, push or delete files unless the task says so.
    5. If a command fails twice in the same way, stop and think about the cause instead of trying it again.
    6. Report only what you have seen. If you could not run something, say so in your summary.
    7. When you fix a bug, look for the same mistake elsewhere, and add a test that would have caught it.
  tools:
    - name: read_file
      description: Returns the lines of a text file. Leave out the numbers to read all of it.
      parameters:
        type: object
        properties: {path: {type: string}, first_line: {type: integer}, last_line: {type: integer}}
        required: [path]
    - name: write_file
      description: Replaces a file. Always give the complete content, never a part or a placeholder.
      parameters:
        type: object
        properties: {path: {type: string}, content: {type: string}}
        required: [path]
    - name: search
      description: Returns each line that matches a regular expression, with its file and number.
      parameters:
        type: object
        properties: {pattern: {type: string}, folder: {type: string}}
        required: [pattern]
    - name: list_files
      description: Returns the names and sizes of the files in a folder, without those that git ignores.
      parameters:
        type: object
        properties: {folder: {type: string}}
        required: [folder]
    - name: run
      description: Runs a shell command in the root of the repository, and returns its output and status.
      parameters:
        type: object
        properties: {command: {type: string}, timeout_seconds: {type: integer}}
        required: [command]
    - name: ask_user
      description: Stops until the user has answered. Use it only for a choice that is theirs to make.
      parameters:
        type: object
        properties: {question: {type: string}}
        required: [question]
messages:
  - &task1
    role: user
    content: The billing tests began to fail on the last day of January. Find out why and fix it.
  - &call1
    role: assistant
    content: I will read the code first.
    tool_calls:
      - id: call00001
        type: function
        function: {name: read_file, arguments: '{"path": "billing/dates.py"}'}
  - &result1
    role: tool
    tool_call_id: call00001
    content: |-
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
  - &answer1
    role: assistant
    content: |-
      `next_invoice_date` keeps the day and changes only the month, so 31 January becomes 31 February, and `replace`
      raises ValueError. The day has to be clamped to the length of the new month:

          year, month = divmod(last.year * 12 + last.month, 12)
          return date(year, month + 1, min(last.day, calendar.monthrange(year, month + 1)[1]))

      That also removes the special case for December. A customer who was billed on the 31st would stay on the 28th after
      February, so the day of the first invoice should be stored and passed in. I have not run the tests yet.
  - &task2
    role: user
    content: The build is red since this morning's merge. Make it green.
  - &call2
    role: assistant
    content: I will see how it fails.
    tool_calls:
      - id: call00002
        type: function
        function: {name: run, arguments: '{"command": "npm run build"}'}
  - &result2
    role: tool
    tool_call_id: call00002
    content: |-
      src/cart/total.ts(14,31): error TS2339: Property 'discount' does not exist on type 'LineItem'.
      src/cart/total.ts(22,5): error TS2322: Type 'string' is not assignable to type 'number'.
      src/checkout/Summary.tsx(48,19): error TS2554: Expected 2 arguments, but got 1.
      src/checkout/Summary.test.tsx(9,10): error TS2305: Module '"../cart/total"' has no exported member 'formatTotal'.
      Found 4 errors in 3 files.
      (status 2)
  - &cleared2 {role: tool, tool_call_id: call00002, content: This result was cleared to save room.}
  - &answer2
    role: assistant
    content: |-
      All four errors come from one merge, which met an older version of the cart. `LineItem` no longer has `discount`,
      since discounts moved to the order. Line 22 assigns a formatted price to a number, and the summary still calls `total`
      without the currency. Its test imports `formatTotal`, which was renamed. I would read the discount from the order,
      format the price only in the summary, pass the currency, and correct the import. No test needs to be weakened.
  - &task3
    role: user
    content: "Make the uploader try three times, with a growing pause, before it gives up."
  - &call3
    role: assistant
    content: I need the present code.
    tool_calls:
      - id: call00003
        type: function
        function: {name: read_file, arguments: '{"path": "sync/upload.py"}'}
  - &result3
    role: tool
    tool_call_id: call00003
    content: |-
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
  - &answer3
    role: assistant
    content: |-
      The retry belongs around one file, so that a failure does not send the whole folder again:

          def put_with_retries(client, bucket, key, file):
              for attempt in range(3):
                  try:
                      with file.open("rb") as stream:
                          return client.put(bucket, key, stream)
                  except ConnectionError:
                      if attempt == 2:
                          raise
                      time.sleep(2**attempt)

      The file is opened anew each time, because a stream that was half read would upload only its rest.
  - &task4
    role: user
    content: The list of orders takes eight seconds to load for our largest customer. Speed it up.
  - &call4
    role: assistant
    content: I will ask for the plan.
    tool_calls:
      - id: call00004
        type: function
        function: {name: run, arguments: '{"command": "make explain-orders"}'}
  - &result4
    role: tool
    tool_call_id: call00004
    content: |-
      Limit (actual time=7912.4..7912.5 rows=50 loops=1)
        -> Sort (actual time=7912.4..7912.4 rows=50 loops=1)
             Sort Key: orders.placed_at DESC
             -> Seq Scan on orders (actual time=0.9..7801.2 rows=184220 loops=1)
                  Filter: ((customer_id = 4417) AND (lower(status) <> 'draft'))
                  Rows Removed by Filter: 21630418
      Execution Time: 7913.0 ms
      (status 0)
  - &task5
    role: user
    content: We are replacing the setting MAX_UPLOAD_MB by max_upload_bytes. Plan and make the change.
  - &call5
    role: assistant
    content: First, its uses.
    tool_calls:
      - id: call00005
        type: function
        function: {name: search, arguments: '{"pattern": "MAX_UPLOAD_MB", "folder": "."}'}
  - &result5
    role: tool
    tool_call_id: call00005
    content: |-
      app/settings.py:31: MAX_UPLOAD_MB = int(os.environ.get("MAX_UPLOAD_MB", 25))
      app/views/files.py:58: if upload.size > settings.MAX_UPLOAD_MB * 1024 * 1024:
      app/views/avatars.py:22: if upload.size > settings.MAX_UPLOAD_MB * 1000000:
      app/templates/upload.html:12: <p>Files may be up to {{ MAX_UPLOAD_MB }} MB.</p>
      deploy/production.env:7: MAX_UPLOAD_MB=200
      tests/test_files.py:90: @override_settings(MAX_UPLOAD_MB=1)
  - &answer5
    role: assistant
    content: |-
      The setting is read in four places, and two of them disagree: files.py counts a megabyte as 1024 * 1024 bytes, and
      avatars.py as a million. With `max_upload_bytes` both compare the size directly, so avatars may become 5% larger. The
      template needs a filter that shows bytes as megabytes. production.env must change in the same release, or the limit
      falls from 200 MB to the default without a word, so the old name should stop the server with a clear message.
  - &task6
    role: user
    content: Our container image takes ten minutes to build after every small edit. Improve that.
  - &call6
    role: assistant
    content: The order of layers may be the cause.
    tool_calls:
      - id: call00006
        type: function
        function: {name: read_file, arguments: '{"path": "Dockerfile"}'}
  - &result6
    role: tool
    tool_call_id: call00006
    content: |-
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
  - &cleared6 {role: tool, tool_call_id: call00006, content: This result was cleared to save room.}
  - &answer6
    role: assistant
    content: |-
      `COPY . .` comes before every slow step, so any edit throws away the system packages, the Python packages and the
      front end. The order should follow how often things change: install the system packages first, in one step with
      `apt-get update`; then copy only requirements.txt and install it; then package.json and its lock file, with `npm ci`;
      and copy the rest last. A .dockerignore that lists .git and node_modules keeps the last step small too.
  - &task7
    role: user
    content: One test fails about once in twenty runs on the build server and never on my laptop. Find the cause.
  - &call7
    role: assistant
    content: I will read the test.
    tool_calls:
      - id: call00007
        type: function
        function: {name: read_file, arguments: '{"path": "tests/test_queue.py"}'}
  - &result7
    role: tool
    tool_call_id: call00007
    content: |-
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
  - &answer7
    role: assistant
    content: |-
      There are three faults. The test waits a fixed tenth of a second, which a busy build server can overrun, so it should
      wait until the queue is empty. Two workers may finish in either order, so the order holds only with one worker. And
      every lambda reads `number` when it runs, so the list is five times 4 and is sorted whatever happens. With
      `lambda n=number: finished.append(n)`, one worker and `queue.join()`, the test checks what its name says.
  - &task8
    role: user
    content: Write the release notes for version 2.4 into CHANGES.md. They are for users and not for developers.
  - &call8
    role: assistant
    content: I need the commits.
    tool_calls:
      - id: call00008
        type: function
        function: {name: run, arguments: '{"command": "git log --format=%s v2.3.."}'}
  - &result8
    role: tool
    tool_call_id: call00008
    content: |-
      Export a calendar as a PDF, one week to a page
      Keep the time of a repeating event when the clocks change
      Move the date helpers into their own module
      Let a guest decline with a message
      Stop sending two reminders after an event was moved
      Drop support for importing the format of version 1
      Load the month view in a third of the time
      Translate the settings into Polish and Turkish
      (status 0)
requests:
  - <<: *shared
    messages: [*task1]
  - <<: *shared
    messages: [*task1, *call1, *result1]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2, *call2, *result2]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2, *call2, *result2, *answer2, *task3]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2, *call2, *result2, *answer2, *task3, *call3, *result3]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2, *call2, *cleared2, *answer2, *task3, *call3,
               *result3, *answer3, *task4]
  - <<: *shared
    messages: [*task1, *call1, *result1, *answer1, *task2, *call2, *cleared2, *answer2, *task3, *call3,
               *result3, *answer3, *task4, *call4, *result4]
  - <<: *shared
    messages: [*task5]
  - <<: *shared
    messages: [*task5, *call5, *result5]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6, *call6, *result6]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6, *call6, *result6, *answer6, *task7]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6, *call6, *result6, *answer6, *task7, *call7, *result7]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6, *call6, *cleared6, *answer6, *task7, *call7,
               *result7, *answer7, *task8]
  - <<: *shared
    messages: [*task5, *call5, *result5, *answer5, *task6, *call6, *cleared6, *answer6, *task7, *call7,
               *result7, *answer7, *task8, *call8, *result8]
