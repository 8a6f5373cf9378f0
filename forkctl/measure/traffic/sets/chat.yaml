# What people ask an assistant: to explain, advise and write, and to rework a text that they paste.
# A model wrote these for forkctl. Changing one changes every figure that was measured with the set.
- prompt: >-
    I have never understood why there are two high tides a day when there is only one Moon. Explain it step by step to
    someone who left physics behind at school, and then say why the tides are stronger in some weeks than in others.
- prompt: >-
    My partner and I have five days in Portugal in late October, no car, and a modest budget. We like walking, food
    markets and old railway stations, and we dislike queues. Plan each day for us, with how to travel between places.
- prompt: >-
    Write a short story about a lighthouse keeper who begins to receive letters addressed to the keeper before her. Tell
    it in the first person, include some dialogue, and give it an ending that is hopeful without being sentimental.
- prompt: |-
    Correct the spelling and grammar of this notice and give me the whole text back. Change nothing else.

    Dear residents, the water will be turned of in the whole building on Tuesday between nine in the morning and two in
    the afternoon, while the plumbers replace the main valve in the cellar. Please fill a few bottles the evening before,
    and do not start you're washing machine or dishwasher that morning. When the water comes back it may look brown for a
    minute or two, which is harmless, so let the cold tap run until it is clear. If you need help to carry water, or if
    someone in your flat depends on it for medical reasons, please tell the caretaker by Monday at noon. We apologise for
    the inconvenience and thank you for your patients.
- prompt: >-
    I am 34, rent my flat, have no debts, and can put aside about a tenth of my pay. Explain the difference between an
    emergency fund, a pension and an index fund, in which order people usually build them, and the mistakes to avoid.
- prompt: >-
    What were the main causes of the fall of the Western Roman Empire? Give the economic, military and political
    explanations in turn, and say where historians disagree and why the eastern half survived.
- prompt: >-
    I have chickpeas, two aubergines, a tin of tomatoes, rice, yoghurt and the usual spices. Give me a full recipe for four
    people with quantities and times, and tell me what I can prepare the evening before.
- prompt: |-
    Turn these notes into proper minutes, with a section for decisions and a list of who does what by when.

    Allotment society, March meeting, eleven present. The treasurer says that the account holds 1,840 after the insurance
    was paid. The north fence came down in the storm, and two quotes have arrived, 620 and 910; the cheaper firm cannot
    come before May. Agreed to take the cheaper one, and Ruth will patch the gap with netting this weekend. Nineteen people
    are on the waiting list, and plots 7 and 22 have not been worked for a year, so Tomas will write to both tenants by the
    end of the month. A long argument about bonfires ended without a vote. The seed swap is on the second Saturday of April,
    and Anjali will make the posters and book the hall.
- prompt: >-
    Write an email to my landlord. The heating has failed three times since November, each repair took over a week, and I
    have a small child. I want a permanent repair and some of the rent back. Be firm and polite, and propose a deadline.
- prompt: >-
    How does a vaccine teach the immune system to recognise a virus? Describe what antibodies, B cells and T cells each do,
    and explain why some vaccines last a lifetime while others are given every year.
- prompt: >-
    I can run for about ten minutes without stopping and would like to finish a ten-kilometre race in three months. I have
    three free evenings a week and a sore left knee now and then. Make me a plan, and tell me which warning signs to heed.
- prompt: >-
    Our town is debating whether to close its main shopping street to cars. Make the strongest case for it, then the
    strongest case against it, and finish with the evidence that the council should gather before it decides.
- messages:
    - {role: system, content: You are a patient tutor. Work through each problem in steps and check the result.}
    - role: user
      content: >-
        One train leaves a station at 60 kilometres an hour. Forty minutes later a second follows it at 90 kilometres an
        hour. When and where does it catch up? Afterwards, show me how to recognise other problems of this kind.
- prompt: |-
    Rewrite this description for a customer who knows nothing about bicycles. Keep every fact.

    The frame is butted aluminium with a carbon fork and mounts for a rack and mudguards. A single chainring drives an
    eleven-speed cassette, so there is only one shifter to think about. The hydraulic disc brakes work equally well in the
    rain, and the tyres are forty millimetres wide and can be run without inner tubes. The medium size weighs just under
    eleven kilograms without pedals. The frame is guaranteed for ten years and all other parts for two, and the first
    service is free if it is booked within three months of the purchase.
- prompt: >-
    Next week I have an interview to manage a small public library, after eight years in a bookshop. Which questions should
    I expect, how can I answer the one about having no library experience, and what should I ask them?
- prompt: >-
    Explain what happens between my typing an address into a browser and the page appearing. Cover the name lookup, the
    encrypted connection and the drawing of the page, and use an everyday comparison for each part.
- messages:
    - {role: user, content: "The leaves of my tomato plants are turning yellow. What is wrong?"}
    - {role: assistant, content: "There are several possible causes. Which leaves are affected, and how do you water?"}
    - role: user
      content: >-
        The lowest ones first, and some have brown rings. They grow in pots on a balcony, and I water them from above every
        evening. Go through the likely causes, how I can tell them apart, and what to do about each.
- prompt: >-
    Write a speech of about three minutes for my sister's wedding. She is a vet who once drove all night to collect a lame
    donkey, and he is a quiet maths teacher who went along on what was their second date. Make it warm and a little funny.
- prompt: >-
    Why do prices rise when a central bank keeps interest rates low, and how does raising them bring inflation down? Follow
    the effect through a family with a mortgage, a small firm and a pensioner.
- prompt: |-
    Read these three reviews of our cafe. Quote each complaint word for word, and write a friendly reply to each reviewer.

    1. The cardamom buns are the best in town, but we waited twenty-five minutes for two coffees on a Sunday morning and
    nobody told us why.
    2. A lovely room and kind staff. Sadly the only step-free entrance was blocked by delivery crates, so my father had to
    wait outside in his wheelchair.
    3. I came to work for an hour and found that the music was too loud to think and that none of the sockets near the
    window had any power.
- prompt: >-
    My eight-year-old asked why the sky is blue in the day, red in the evening and black at night. Give me an answer for
    her, an experiment that we can do in the kitchen, and then the fuller explanation for me.
- prompt: >-
    I want to learn Spanish well enough to talk with my in-laws within a year, and I have half an hour a day. How should I
    divide the time between listening, speaking, vocabulary and grammar, and how should that change as I improve?
- prompt: >-
    Compare a heat pump with a gas boiler for an old brick house with radiators. Explain how each works, what decides the
    running cost, what I would have to change in the house, and which questions I should put to an installer.
- prompt: >-
    Invent the setting for a board game about rival guilds of mapmakers. Describe the world, four guilds with their
    strengths and weaknesses, what a player does in a turn, and how the game is won.
- prompt: >-
    Two people on my team have stopped talking to each other after a project went badly, and each blames the other. I am a
    new manager. Tell me how to prepare for a conversation with them, what to say first, and what to do if it fails.
- prompt: |-
    Put these instructions into a numbered list, one action to a step, using the same words wherever you can.

    Before you descale the machine, empty the drip tray and take the filter out of the water tank. Fill the tank to the
    upper mark with warm water and stir in one sachet of descaler until it has dissolved. Place a jug that holds at least
    a litre under the spout, then hold both buttons until the orange light begins to flash. The machine will pump in short
    bursts for about twenty minutes. When the light stays on, rinse the tank well, fill it with fresh water and press the
    left button to flush the pipes. Finally put the filter back and throw away the first cup of coffee.
- prompt: >-
    How did the printing press change Europe in its first century? Discuss religion, science, language and business, and
    say in which ways the comparison with the internet holds and in which it misleads.
- prompt: >-
    I fall asleep easily but wake at three and lie there for hours. Explain how sleep cycles work, which habits are known to
    help or harm, and at what point it makes sense to see a doctor.
- prompt: >-
    I am thinking of opening a stall that repairs clothes at a weekly market. Help me write a simple business plan: the
    customers, the prices, the equipment, the costs of the first year, and how I can test the idea cheaply.
- prompt: >-
    What is the difference between weather and climate, and how can scientists say anything about the year 2080 when they
    cannot forecast next month? Describe how the models are built and how they are tested.
- prompt: >-
    Our book club has just read Frankenstein. Summarise the plot, describe its three main themes, and suggest questions that
    will get a quiet group arguing.
- prompt: >-
    We are adopting a nervous two-year-old dog from a shelter and already have an elderly cat. Describe how to prepare the
    house, how to handle the first day and the first month, and how to introduce the two animals.
