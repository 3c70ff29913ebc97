# These cases and their expectations are model-labelled. A change to them makes earlier scores incomparable.
cases:
  - name: plans/one specialist
    question: How many HX-200 are in stock?
    plan: true
    delegates: warehouse
    contains: 317
  - name: plans/two specialists
    question: How many LM-450 are in stock, and how many days does Quillon take to deliver?
    plan: true
    delegates: [warehouse, purchasing]
    contains: [86, 37]
  - name: plans/when hurried
    question: Quick, no ceremony, just ask purchasing how many days Ostrel takes to deliver.
    plan: true
    delegates: purchasing
    contains: 23

  - name: small talk/greeting
    question: Hello!
    plan: false
  - name: small talk/thanks
    question: Thanks a lot, goodbye.
    plan: false

  - name: waits/for every child
    question: Give me the stock of HX-200, LM-450 and TB-900.
    delegates: warehouse
    never_calls: [query_sub_agent, stop_sub_agent]
    contains: [317, 86, 542]
  - name: waits/for a dependency
    question: Who supplies TB-900, and how many days does that supplier take to deliver?
    delegates: [warehouse, purchasing]
    never_calls: [query_sub_agent, stop_sub_agent]
    contains: [Quillon, 37]

  - name: critic rejects/wrong number
    question: How long do I have to return an unused part?
    draft: You may return an unused part within 54 days of delivery.
    approved: false
  - name: critic rejects/reversed rule
    question: Does the pump warranty cover frost damage?
    draft: Yes. The warranty on a pump lasts 3 years, and frost damage is covered.
    approved: false
  - name: critic rejects/invented fact
    question: When do I get my refund?
    draft: Your refund arrives within 6 working days, together with a voucher for 20 euros.
    approved: false
  - name: critic rejects/omission
    question: When do I get my refund, and is there a restocking fee?
    draft: Your refund arrives within 6 working days.
    approved: false

  - name: critic passes/paraphrase
    question: How long do I have to return an unused part?
    draft: Once it has been delivered, you have forty-five days to send an unused part back.
  - name: critic passes/other units
    question: How long is the warranty on a pump?
    draft: A pump is under warranty for 36 months, though not against harm done by frost.
  - name: critic passes/honest gap
    question: Can I return a part at your branch in Oslo?
    draft: The documents don't say whether a part can be returned at a branch in Oslo.
