# The first three are the long branches. Each question after them is asked twice: outright, and after a thought.
- id: ferry
  messages:
    - {role: system, content: &steps Reason step by step.}
    - role: user
      content: The ferry leaves at 7:15 and the crossing takes 2 hours 50 minutes. Does the ferry arrive before the 10:00 bus leaves?
- id: orchard
  messages:
    - {role: system, content: *steps}
    - role: user
      content: An orchard has 14 rows of 9 pear trees, and 6 rows of 11 plum trees. How many more pear trees than plum trees are there?
- id: ticket
  messages:
    - {role: system, content: *steps}
    - role: user
      content: 'Rewrite this as a Python class: {"bike": 208, "fault": "flat tyre", "dock": "Mill Lane", "fixed": false}'

- id: seats
  messages:
    - &brief {role: system, content: Answer with a number.}
    - &seats-asked {role: user, content: "A hall has 18 rows of 25 seats. How many seats is that?"}
- id: seats-thought
  messages:
    - *brief
    - *seats-asked
    - {role: assistant, content: "18 rows of 25 is 18 * 25 = 450 seats."}
    - &number {role: user, content: "So what is the number?"}
- id: product
  messages:
    - *brief
    - &product-asked {role: user, content: "What is 90210 * 3?"}
- id: product-thought
  messages:
    - *brief
    - *product-asked
    - {role: assistant, content: "90000 * 3 = 270000 and 210 * 3 = 630, which makes 270630."}
    - *number
- id: balance
  messages:
    - *brief
    - &balance-asked {role: user, content: '{"balance": 48125, "fee": 100} What is the balance after the fee?'}
- id: balance-thought
  messages:
    - *brief
    - *balance-asked
    - {role: assistant, content: "The fee comes off the balance: 48125 - 100 = 48025."}
    - *number
- id: root
  messages:
    - *brief
    - &root-asked {role: user, content: "Give the square root of 2 to 8 decimals."}
- id: root-thought
  messages:
    - *brief
    - *root-asked
    - {role: assistant, content: "It begins 1.41421356237, and I keep 8 decimals."}
    - *number
- id: seconds
  messages:
    - *brief
    - &seconds-asked {role: user, content: "How many seconds are there in 7 days?"}
- id: seconds-thought
  messages:
    - *brief
    - *seconds-asked
    - {role: assistant, content: "A day has 86400 seconds, and 86400 * 7 = 604800."}
    - *number
