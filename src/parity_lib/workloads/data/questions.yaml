# Messages to a housing and delivery help desk, and the questions that a classifier would ask about each.
states:
  parcel: My parcel was left in the rain and the books are ruined.
  leak: Water is coming through the ceiling light.
  praise: The new lift is wonderful, thank you!
  invoice: Could you resend the October statement? My accountant wants it as a spreadsheet, whenever you have time.
  threat: Fix the gate or I will let every tyre in your car park down myself. You people are useless.
  german: Die Heizung ist seit drei Tagen kalt, und meine Mutter ist neunzig Jahre alt.
  spanish: Me mudo en junio. ¿Cómo devuelvo las llaves y cuándo recupero la fianza?
  chinese: 快递柜的密码不对，我的药还在里面，今天必须取出来。
  arabic: شكرا لكم، وصل الطرد قبل الموعد وكان سليما.
  russian: Почему с меня дважды взяли плату за парковку?
  history: >-
    I am writing for the fourth time about the damp in the back bedroom. In January your surveyor said that it was
    condensation and left a leaflet. In March a second surveyor found a cracked gutter, and scaffolding went up on
    the wrong side of the building. In May the gutter was replaced, the scaffolding stayed until August, and pigeons
    moved in behind it. The wall is now wetter than before, the wardrobe has split, and my son sleeps in the living
    room because of his cough. I have photographs with dates, both reports and every reference number. I would like
    one named person to take charge of this, a date for the repair, and a reduction in rent for the months in which
    the room could not be used. If I hear nothing in two weeks I will take the file to the ombudsman.
  minutes: >-
    Notes from the residents' meeting, for your records. Fourteen households attended. The bicycle shed is finished
    and everyone is pleased with it. We agreed to keep the courtyard lights on until midnight in winter and to turn
    them off at ten in summer. The parcel room works well, although the shelves would be easier to use with labels.
    Two people asked whether the roof could take solar panels, and one offered to collect quotations. The summer
    party will be on the second Saturday of July, in the laundry room if it rains. Nothing here needs an answer, but
    the caretaker asked us to pass on that the spare key to the boiler room has turned up in the piano.

sets:
  routing:
    team: {type: choice, question: "Who should handle this?", options: [Repairs, Deliveries, Accounts, Nobody]}
    reply: {type: yes_no, question: "Does the writer expect a reply?"}
    effort: {type: score, question: "How much work will this take?", options: [Minutes, Hours, Days, Weeks]}
  urgency:
    today: {type: yes_no, question: "Must someone act today?"}
    harm: {type: score, question: "How much harm could a delay do?", options: [None, Slight, Some, Serious, Grave]}
    risk: {type: choice, question: "What is most at risk?", options: [Health, Property, Money, Goodwill, Nothing]}
  tone:
    warmth: {type: score, question: "How friendly is this?", options: [Hostile, Neutral, Warm]}
    feeling: {type: choice, question: "What does the writer feel?", options: [Anger, Worry, Gratitude, Curiosity]}
    abuse: {type: yes_no, question: "Is the message abusive?"}
  money:
    owed: {type: yes_no, question: "Might we owe the writer money?"}
    cost: {type: score, question: "How costly is a remedy?", options: [Free, Cheap, Moderate, Expensive]}
    remedy: {type: choice, question: "Which remedy fits best?", options: [Refund, Repair, Information]}
  records:
    language:
      type: choice
      question: "Which language is this in?"
      options: [English, German, Spanish, Chinese, Arabic, Russian]
    repeat: {type: yes_no, question: "Has the writer raised this before?"}
    detail: {type: score, question: "How complete are the facts?", options: [Vague, Partial, Complete]}
