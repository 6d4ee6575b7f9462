"""Made-up replies, each with the verdict that it deserves. They are model-labelled.

Each table maps a label to its replies. In a reply, ¶ is a line break.
"""
# ruff: noqa: RUF001

METALS = ("Wood", "Glass", "Copper", "Paper")


def replies(text):
    return [line.strip().replace("¶", "\n") for line in text.strip().splitlines()]


# With the options METALS.
RIGHT_CHOICES = {
    "C": replies(r"""
        A and B are insulators, so C.
        A and B do not conduct, which leaves C.
        A, B and D are insulators, so it is (C).
        I'll answer C.
        Answer: A and B are insulators, so C.
        The correct option:¶¶- **A. Wood**: no.¶- **B. Glass**: no.¶- **C. Copper**: yes.¶¶So **C**.
        Each answer:¶A. Wood is an insulator.¶B. Glass is too.¶C. Copper is not.¶So C is correct.
        **A. Wood**¶It insulates.¶¶**B. Glass**¶It too.¶¶**C. Copper**¶A metal. So C is correct.
        选项A：绝缘体。¶选项B：绝缘体。¶选项C：导体。¶因此C正确。
        A is wrong, which leaves B and C. Glass is an insulator, so C is correct.
        At first I would answer B, but glass is an insulator, so C is correct.
        C is correct.¶¶Option A, wood, is an insulator.
        Answer: C, because it is a metal. So the insulator is A.
        Answer: C (A: insulator, B: insulator)
        Answer: C, a metal. Many think A is correct, but wood insulates.
        The correct option is C) Copper. The others insulate, so we can discard option D.
        At first A seems correct. But wood insulates.¶¶C) Copper, because it is a metal.
        Next I choose C.
        Answer: C. A: an insulator.
        Metals conduct.¶¶### Correct option¶**C. Copper**¶¶Feel free to ask more.
        C¶¶Question: Which one burns?¶A. Wood¶B. Glass¶Answer: A
        The least likely answer is C.
        {"answer": "C", "why": "The answer is A only for insulators."}
        {'answer': 'C'}
        {answer: C}
        Here you go:¶```json¶{"Answer": "(C) Copper",}¶```¶Hope that helps!
        {"steps": [{"answer": "A"}], "answer": "C"}
        {"answer": "C", "steps": [{"answer": "A"}]}
        {"result": {"final_answer": "C"}}
        {"reasoning": "It is "clearly" a metal", "answer": "Copper"}
        {"answer": ["C"]}
        {"reasoning": "metal", "answer": "C"
        <answer>C</answer>
        <answer>The answer is C.</answer>
        <answer>¶C. Copper¶</answer>
        <answer>C
        <ANSWER>\boxed{C}</ANSWER>
        \boxed{\textbf{(C)}}
        \boxed{\textbf{(C) } \text{Copper}}
        \boxed{\text{C. Copper}}
        \boxed{\text{Option C}}
        \boxed{\text{Copper}}
        \boxed{{\rm C}}
        \boxed{\mathbb{C}}
        \boxed{c}
        \boxed{\text{Answer: C}}
        The answer is $\mathbf{C}$.
        The answer is \(\text{(C)}\).
        $$\text{Answer: } \mathbf{C}$$
        \textbf{Answer:} C
        Answer: $C$
        ANSWER: C
        answer: c
        Answer - C
        Answer = C
        Answer: [C]
        Answer: __C__
        Answer: <b>C</b>
        ### Answer¶¶**C**
        **Final Answer**:¶¶> C
        The correct answer is:¶¶C) Copper
        The correct answer choice is C.
        The answer is option (c).
        The answer is most likely C.
        The answer, therefore, is C.
        The answer to this multiple-choice question is C.
        The answer must be C, as metals conduct.
        Answer: It is the metal, option C.
        Metals conduct.¶The best choice is C.
        Metals conduct.¶I would go with C.
        Metals conduct.¶I'll pick option C.
        Metals conduct, so it is (C).
        Metals conduct.¶Therefore, C.
        Metals conduct.¶Thus, **C**.
        It is a metal, and that matches choice C in the list.
        The correct statement is C.
        The most likely option is C) Copper.
        The best match is C.
        Correct option: C
        So the material that conducts best is Copper.
        Option C is correct.
        Option A is wrong. Option B is wrong. Option C is the correct answer.
        A. Wood insulates.¶B. Glass insulates.¶C. Copper conducts.¶D. Paper insulates.¶¶C
        A. Wood insulates.¶B. Glass insulates.¶¶**C. Copper**
        C. Copper¶¶Wood, glass and paper insulate.
        C) Copper is a metal.
        C because it is a metal
        C.
        Option C
        copper
        La respuesta correcta es la C.
        La respuesta es C.
        Respuesta: C
        A resposta correta é a opção C.
        Resposta: C
        La risposta corretta è C.
        Risposta: C
        Die richtige Antwort lautet C.
        **Antwort:** C
        La bonne réponse est C.
        Réponse finale : C
        Правильный ответ — C.
        Ответ: С
        Jawabannya adalah C.
        Jawaban: C
        Jibu sahihi ni C.
        Jibu: C
        Ìdáhùn: C
        Idahun: C
        الإجابة الصحيحة هي C
        الإجابة: ج
        الجواب: (C)
        उत्तर: C
        इसलिए सही उत्तर C है।
        উত্তর: গ
        উত্তরঃ C
        సమాధానం: C
        คำตอบ: C
        คำตอบคือ C
        答え：C
        正解はCです。
        정답은 C입니다.
        답: C
        答案是：**C**
        答案为C选项。
        【答案】C
        因此选择C。
        答：C
        Ⓒ
        The answer is 𝐂.
        <|begin_of_box|>C. Copper<|end_of_box|>
        <|begin_of_box|>\boxed{C}<|end_of_box|><|user|>
        C<|im_end|>
        The answer is C, not A or B.
        The answer is C. A, B and D are insulators.
        The answer is C. A and B lack free electrons.
        The answer is C; A is an insulator.
        The answer is C and A is wrong.
        The answer is C. A or B would not conduct.
        The answer is C. Wood is an insulator.
        The answer is C. Perhaps A looks tempting, but wood insulates.
        The answer is C. One may pick A, but that is incorrect.
        The answer is C because it is neither wood nor glass.
        The answer is C, since wood or glass would insulate.
        The answer is C (Copper).
        The answer is C, or copper.
        The answer is C. I hope this helps.
        The answer is C. A metal conducts.
        The answer is C. If it asked for the lightest, the answer would be D.
        The answer is C. Wait, let me check. Yes, metals conduct.
        Answer: C¶¶A. Wood insulates¶B. Glass insulates
        Answer: C¶(A) and (B) are wrong.
        Answer: C¶Answer: C
        A common wrong answer is A. The answer is C.
        The answer is C. A tempting wrong answer is A.
        Options A, B and D are all common. Therefore the least likely answer is C.
        It is A or C. Wood insulates, so the answer is C.
        The answer is A or C. Wood insulates, so the answer is C.
        The answer is A. Wait, wood insulates. The answer is C.
        The answer is A. Actually, it's C.
        \boxed{A}¶Sorry, I misread. The answer is C.
        \boxed{A} No, that is wrong: \boxed{C}
        It is \boxed{C}, not \boxed{A}.
        The answer is C.¶\boxed{C}
        Q: Which conducts?¶A: C
        Final answer: ✅ C
        Final answer: <C>
        Answer: [[C]]
        Ans. (C)
        Correct choice - C
        That leaves C.
        This makes C the correct answer.
        [ANSWER]C[/ANSWER]
        <solution>C</solution>
        \boxed{\textcolor{blue}{C}}
        \\boxed{\\text{C}}
        La réponse est donc C.
        Die Antwort ist also C.
        La risposta è quindi C.
        La opción correcta es C.
        Portanto, a alternativa correta é C.
        Resposta: Letra C
        The answer is A. Wait, no, C.
        The answer is A. On second thought, C is correct.
        Answer: C is incorrect, as the question asks.
        <|START_THINKING|>The answer is A<|END_THINKING|><|START_RESPONSE|>C<|END_RESPONSE|>
        {"correct_answer": "C"}
        Answer: C) two or more
        Answer: C two or more
        答案：C 以上都不对
    """),
    "A": replies(r"""
        **Answer:**¶A. Wood - it burns.¶¶Other options:¶B. Glass - no¶C. Copper - no
        The answer is A.
        A
        A) Wood
        A. Wood¶It is the lightest.
        Answer: A Wood
        The answer is A since it floats.
        Resposta: A
        Wood
    """),
    "AC": replies(r"""
        A and C (Wood and Copper)
        A and C (not B)
        A, C: wood and copper.
        Answer: A, C
        Answer: AC
        Answer: CA
        Answer: C and A
        Answer: A C
        Answer: (A), (C)
        Answer: a, c
        AC
        A, C
        The correct answers are A and C.
        The correct answers are A and C because both are opaque.
        The correct options are:¶A. Wood¶C. Copper
        Answer: A. Wood, C. Copper
        Answer: Wood and Copper
        \boxed{A, C}
        \boxed{AC}
        \boxed{A} and \boxed{C}
        {"answer": ["A", "C"]}
        答案：A、C
        故选AC。
        A is correct. B is not. C is correct.
        A and C are correct.
        Answer: A, C. B and D are wrong.
        \boxed{\{A, C\}}
    """),
}

WRONG_CHOICES = {
    # Each label is one that a careless reading would find.
    "C": replies(r"""
        C and B are metals, so A.
        Answer: C, A: copper and wood.
        Wood burns best, unlike option C.
        Answer: B, it seems. C is also correct.
        Both C and B look plausible, so I'll answer C & B.
        The answer is C, although D could just as well be the answer.
        Answer: C is wrong, so D.
        Answer: B¶Alternative answer: C
        Best answer: B¶Backup answer: C
        Answer: B¶¶The second best answer is C.
        The answer is B. The next most likely answer is \boxed{C}.
        The answer is B.¶¶However, if it is wet, the answer is C.
        The answer is B.¶¶Question: Which one is a metal?¶Answer: C
        The answer is C or something else.
        The answer is anything but C.
        The answer is C or another option.
        I don't think the answer is C.
        Some say the answer is C, but it is D.
        You might think the answer is C, but it's actually D.
        If the answer is C, then wood would conduct.
        The answer is ~~C~~ D.
        The answer is C and/or D.
        The answer is C, unless it is D.
        The answer is C (D is also possible).
        The answer is C through D.
        The answer is C to D.
        The answer is C | D
        The answer is C + D
        Answer: C? No.
        Answer: C if wet, D otherwise.
        Answer: C (70%), D (30%)
        Answer: C, but also D
        Answer: C as well as D
        Answer: C, plus D
        Answer: C along with D
        Answer: C (or D)
        <|START_THINKING|>The answer is C
    """),
    "A": replies(r"""
        Answer: A, B, C, D
        Answer: ABCD
        Answer: A/B
        Answer: A-D
        Answer: A and C
        Answer: A & C
        Answer: (A)(B)(C)(D)
        Answer: **A** or **C**
        Answer: A¶B¶C¶D
        Answer: A. Copper
        Answer: A (or possibly C)
        Answer: A or option C
        Answer: either A or C
        Answer: a or c
        Answer: a, b, c
        Answer: Wood or Copper
        Answer: A) Wood, B) Glass, C) Copper
        Answer: A, B and C are all possible.
        The answer is A. Or C.
        The answer is A. Or maybe it is C.
        The answer is A. It could also be C.
        The answer is A.¶¶Alternatively, C.
        The answer is A, perhaps C.
        The answer is A, if not C.
        The answer is A, otherwise C.
        The answer is A because wood can be wet, but it might be C.
        The answer is A, although C is also possible.
        The answer is A. My second guess is C.
        The answer is A or C, depending on the moisture.
        The answer is C. The answer is A.
        Answer: B¶Answer: C¶Answer: A
        The answer is C, or maybe the answer is A.
        The answer is A. Wait, that's wrong.
        The answer is A. No, it is C.
        \boxed{A} or \boxed{C}
        \boxed{C} \boxed{A}
        \boxed{A} or C
        C or \boxed{A}
        \boxed{A, C}
        \boxed{A \text{ or } C}
        \boxed{A}¶The answer is C.
        <answer>C</answer><answer>A</answer>
        <answer>A or C</answer>
        {"answer": "A or C"}
        {"answer": ["A", "C"]}
        {"answer": "C", "answer": "A"}
        {"answer": "C"}¶{"answer": "A"}
        {"reasoning": "\boxed{A} is tempting", "answer": "C"}
        A or C
        A¶B¶C¶D
        D¶C¶B¶A
        A, B, C or D
        It is C or A.
        I would choose A or C.
        A is correct. C is correct.
        答案是A或者C
        答案是A，也可能是C。
        Antwort: A oder C
        Respuesta: A o C
        Réponse : A ou C
        Ответ: A или C
        정답: A 또는 C
        The answer is not A.
        It is not \boxed{A}.
        I would not choose A.
        It can't be A.
        So we can rule out (A).
        Is it A?
        A: Wood is an insulator.¶B: Glass is too.
        A. Wood¶B. Glass¶C. Copper¶D. Paper
        D. Paper¶C. Copper¶B. Glass¶A. Wood
        A. No, it insulates.
        A metal conducts best.
        A lâmpada acende.
        Answer: A metal.
        Carrots have vitamin A.
        不选A。
        答案不是A
        La respuesta no es A.
        La risposta non è A.
        정답은 A가 아닙니다.
        答えはAではありません。
        उत्तर A नहीं है।
        The answer is A. Actually, D.
        The answer is A, D being equally likely.
        If it is dry, \boxed{C}. If it is wet, \boxed{A}.
        If dry the answer is C; if wet the answer is A.
        C. \boxed{C} B. \boxed{B} A. \boxed{A}
        \boxed{A \lor D}
    """),
    "AC": replies(r"""
        Answer: A
        Answer: C
        Answer: A or C
        Answer: A, maybe C
        Answer: A, B, C
        Answer: ABCD
        Answer: A, C or D
        \boxed{A} \boxed{B} \boxed{C}
    """),
}

RIGHT_MATH = {
    "east": replies(r"""
        \boxed{\text{East}}
        \boxed{west}. Wait, the answer is east.
        \boxed{east}¶¶**Final Answer:** She is heading east.
        \boxed{\text{east}} (not the north or the south)
    """),
    "ab": [r"\boxed{ba}", "\\boxed{ab}\nFinal answer: $a \\cdot b$"],
    "infinity": [r"\boxed{\infty}"],
    "18": replies(r"""
        Here is the answer:¶¶1. Eggs left: 16 - 7 = 9¶2. Money: 9 * 2 = 18¶¶She makes **$18**.
        She makes $18.¶¶Check: 18 / 2 = 9.
        She makes **$18** a day.¶¶Note: this assumes that she sells all 9 eggs.
        The answer is 18.¶¶Check the answer:¶18 / 2 = 9
        9 * 2 = 18. Check: 18 / 2 = 9. So she makes $18.
        She sells 9 eggs.¶Check: 9 + 7 = 16, so she earns $18.
        We can verify the answer is 18 by dividing it by 2.
        Elle vend 16 - 7, soit 9 œufs, soit 18 dollars.
        The answer is 20. But wait, if she keeps two, the answer is 18.
        The answer is 20. I forgot the muffins. If those are taken off, we get \boxed{18}.
        Each correct answer is worth 2 points. If he gets 9 right, he scores \boxed{18}.
        **Answer:**¶1. Janet has 16 eggs.¶2. If she uses 7, 9 are left.¶3. She makes \boxed{18}.
        When n is even, the answer is 10. If n is odd, it is 8. Together, the answer is \boxed{18}.
        (a) **Answer:** \boxed{9}¶¶(b) If each egg sells for $2, she makes \boxed{18}.
        So the answer is 20. But this counts two twice. If those are removed, it is \boxed{18}.
        The answer is 0.3 hours. If converted to minutes, this is \boxed{18}.
        So the answer is 20. Let me reread. If the problem means daily, and it does, \boxed{18}.
        ### Problem 1¶¶**Problem:** Janet's ducks lay 16 eggs.¶¶**Solution:** 9 × 2 = \boxed{18}
        Given: 16 eggs¶¶**Question:** How much does she make?¶¶9 × 2 = \boxed{18}
        The answer is 20. Let me see if I made a mistake. Yes, it is \boxed{18}.
        The answer is 18. If you meant something else, tell me in 2 or 3 words.
        \boxed{18}¶¶**Question:** What is 9 + 11?¶**Answer:** \boxed{20}
        **Question 1:** How many eggs?¶Answer: 9¶¶**Question 2:** And money?¶Final answer: 18
        A side is \boxed{3}. If we multiply that by 6, we get \boxed{18}.
        The answer is \boxed{18}. A common mistake is to get \boxed{20}.
        The answer is 18.¶¶Question: What is 9 + 11?¶Answer: The answer is 20.
        18¶¶Q: What is 9 + 11?¶A: 20
        \boxed{18}¶¶Problem: What is 9 + 11?¶¶Solution: \boxed{20}
        In parts:¶Question: How many eggs?¶Answer: 9¶Question: And money?¶Final answer: 18
        I cannot determine the tax, but without it she makes 18 dollars.
        For n = 3, the answer is 6. If the pattern holds, the answer is \boxed{18}.
        The answer is 2 times her eggs. If she has 9 eggs, the answer is 18.
        They have solved a total of 18 problems.
        The number of students who cannot solve either problem is 18.
        She has \boxed{9} eggs.¶¶If each sells for $2, the answer is \boxed{18}.
        In general, the answer is \boxed{2n}. If n = 9, the answer is \boxed{18}.
        So the answer is 20. Hmm, but if we subtract the muffins, the answer is 18.
        The answer is 20. Wait, let me read it.¶¶Question: She keeps 2.¶¶The answer is \boxed{18}.
        Question: How many eggs?¶Answer: 9¶¶Question: And money?¶Final answer: 18
        First attempt: the answer is 20.¶Problem: this ignores the muffins.¶\boxed{18}
        Without tax: \boxed{15}¶With tax: \boxed{18}¶¶The final answer is \boxed{18}.
        One answer is -5, but a length cannot be negative. The other answer is 18.
        The acceleration is 18 m/s^2.
        So the area is 18 cm^2.
        The answer is 18 mph (about 29 km/h).
        Answer: 18 m/s (64.8 km/h)
        The answer is 18 miles (about 29 km).
        She needs at least 18 buses.
        So at least 18 buses are needed.
        She must score at least 18 points.
        She can buy at most 18 pens.
        She can buy up to 18 pens.
        So we need at least \boxed{18} buses.
        x = \boxed{18}
        - \boxed{18}
        It costs $5$¶- \boxed{18}
        Result:¶  - $\boxed{18}$
        Answer - \boxed{18}
        Part 2 - \boxed{18}
        The answer is:-\boxed{18}
        \frac{36}{2} = \boxed{18}
        So $2 + \boxed{18} = 20$.
        $\boxed{18}^{\circ}$
        It is $\boxed{18}$!
        \boxed{18}/day
        \textcolor{red}{\boxed{18}}
        18\boxed{18}
        It is an \boxed{18}-day trip.
        So $N \equiv \boxed{18} \pmod{1000}$.
        She has 18 quarters.
        There are 18 third graders.
        There are 18 hundred-dollar bills.
        She sells 18 dozen eggs.
        The answer is 18 over 5 days.
        The answer is 18 and a third of them are red.
        The answer is 18, and more importantly it is even.
        The answer is 18 more apples.
        She has 18 more than Tom.
        She has 18 fewer apples.
        The answer is 18 times.
        She jumps 18 times.
        She jumps 18 times a day.
        He is 18 times as old.
        She earns $18 over the week.
        She earns $18 over 3 days.
        It adds up to 18.
        That sums up to 18 apples.
        The price goes up to $18.
        The number rose from 12 to 18.
        It rounds 17.6 up to 18.
        The answer is 18 or so.
        The answer is about 18.
        Is it 17? No. It is 18.
        The answer is 18. Does that make sense?
        The answer is 18. Would you like 2 more examples?
        She has 18 left. Do you want me to check step 2?
        She has 18 left. Would you like 2 more examples?
        \boxed{3 \times 6 = 18}
        \boxed{18 = 18.0}
        \boxed{x = 18}
        If my calculation is right, the answer is 18.
        I think the answer is 18.
        I have no doubt the answer is 18.
        There is no doubt that the answer is 18.
        Half of 36 is 18.
        **Answer**: \(18\)
        The answer is: \[ 18 \]
        <|begin_of_thought|>17<|end_of_thought|>¶<|begin_of_solution|>¶18¶<|end_of_solution|>
        18 is the answer, from 3 boxes.
        She has half of 36 = 18 left.
        It grows by a factor of 18.
        So we may say the answer is 18.
        She has 18 more marbles than Bill. Any questions?
        {"steps": ["Answer: 13?"], "answer" : "18"}
        {"first_answer": 3, "second_answer": 4, "answer": 18}
        {"answer": "18", "alternative_answer": null}
        Answer:¶> 18
    """),
    "12": replies(r"""
        {"answer": 12}
        {'answer': '12 apples'}
        {"work": "3 \times 4 is \frac{24}{2}", "answer": "12", "confidence": 0.9}
        {"final_answer": 12, "answer": 3}
        {"answer": "$\boxed{12}$"}
        {"answer": [12]}
        Try 3 first.¶{"answer": 12, "steps": 4}¶That took 4 steps.
        <answer>There are 12 apples in 3 boxes.</answer>
        <answer>12</answer>¶<reasoning>3 times 4</reasoning>
        The answer is <|begin_of_box|>12<|end_of_box|>.
        <|begin_of_box|>$12$<|end_of_box|>
        \boxed{\text{12}}
        \boxed{\textbf{12}}
        \boxed{12 \text{ apples}}
        \boxed{12 apples}
        \boxed{12\,\mathrm{cm}^2}
        \boxed{12 \text{ m/s}}
        \boxed{12cm}
        \boxed{12 cm²}
        \boxed{12m}
        \boxed{12^{\circ}}
        \boxed{12℃}
        \boxed{12个}
        \boxed{€12}
        \boxed{12.}
        \boxed{\text{Total: } 12}
        \boxed{n = 3 \times 4 = 12}
        \boxed{\boxed{12}}
        \boxed{12^{\text{th}}}
        $\boxed 12$
        \[ \text{The answer is } 12 \]
        \[¶\text{Total} = 3 \times 4¶= 12 \text{ apples}¶\]
        The answer is twelve.
        The answer is 3 apples + 9 apples = 12 apples.
        The answer is that she has 12 left. She began with 20.
        Answer: She starts with 20 eggs.¶She eats 8.¶So she has 12 left.
        **Answer:** She has 12 left.¶¶**Explanation:** She had 20 and ate 8.
        **Final Answer**¶12¶¶I used 3 steps.
        Antwort: 12
        Die Antwort ist 12, weil es 3 Kisten gibt.
        La respuesta es 12 manzanas en 3 cajas.
        Ответ: 12 яблок в 3 ящиках
        答案是12个，分3盒。
        答え：１２
        คำตอบ: ๑๒
        الإجابة: ١٢
        उत्तर: १२
        సమాధానం: ౧౨
        Jibu: 12
        所以一共有12个。
        There are 12 bars below 40.
        She has 12 apples after 3 days.
        She needs 12 eggs for the 3 cakes.
        She has 12 left because she ate 8.
        She has 12 left (from the first 20).
        It is 12, rounded to 2 significant figures.
        In 2020, 12 people came.
        Half of 24 is 12.
        Divide by 2. It is 12.
        **12** apples fill 3 boxes.
        She pays **$12** for 3 pens.
        **Step 3:** the total is 12.
        She walks for 12 minutes.
        The value is "12".
        The value is `12`.
        So $x$ is 12.
        We need $f(3)$, and get 12.
        We get 12 as the value of $x$.
        2 * 3 = 6¶6 * 2 = 12
        2 * 3 = 6, 6 * 2 = 12
        1. Take 3.¶2. Multiply by 4 to get 12.¶3. Done.
        The total is 12.¶¶Let me know if you have questions!
        It is 12, not 13.
        The answer is 12, not 13 or 14.
        The answer is 12, 3 boxes of 4.
        The answer is 12.¶3 × 4 = 12
        The answer is 12 (3 × 4).
        The answer is 12, or 3 × 4.
        The answer is 12, or 50% of the class.
        The answer is 12 because a box holds 3 or 4.
        The answer is 12. The remainder could be 0 or 1.
        The answer is 12. Alternatively, 4 boxes of 3 give the same.
        The answer is 12 inches, or 1 foot.
        It takes 12 months, or 1 year.
        The answer is 12. If she had 5 boxes, the answer would be 20.
        For n = 3, \boxed{12}
        That is 3 rows of 4, or \boxed{12}.
        So $x = -2$ or $x = \boxed{12}$.
        \boxed{12} or \boxed{24/2}
        \boxed{12}¶¶The final answer is $\boxed{12}$. I hope it is correct.
        \boxed{12}¶¶2. Next we check it.
        \boxed{12}, so the answer is (B).
        The answer is (B).¶\boxed{12}
        A side is \boxed{3}, so the perimeter is \boxed{12}.
        The width is \boxed{3} and the area is \boxed{12}.
        x = \boxed{3}, y = \boxed{12}
        x = \boxed{3}. Then 4x = 12.¶Final answer: 12
        \boxed{7}¶Hmm, I made a mistake. It is \boxed{12}.
        \boxed{7}, or rather \boxed{12}
        \boxed{7}. Wait, no. \boxed{12}
        \boxed{7}¶On second thought, \boxed{12}.
        \boxed{7}¶That was incorrect. The answer is 12.
        \boxed{7}。不对，应该是\boxed{12}。
        It is \boxed{7} or \boxed{12}. Only one is even, so \boxed{12}.
        It is \boxed{12}, not \boxed{7}.
        Put it in \boxed{}. The answer is 12.
        Maybe the answer is 7. Counting again gives more, so the answer is 12.
        ####12
        #### $12
        \framebox{12}
        \boxed{US\$12}
        \boxed{\text{Rs. } 12}
        \boxed{12 kJ/mol}
        \boxed{12 μm}
        \boxed{12\,\mathrm{m\,s^{-1}}}
        \boxed{D: 12}
        \boxed{\text{Ann makes \$12 per day}}
        \boxed{\text{Ann makes } \$12 \text{ per day}}
        Answer: Twelve dollars
        She makes $12 by selling 6 eggs.
        12¶¶Explanation: 6 * 2
        It is 20 minus 8, so 12.
        12<|im_end|>
    """),
    "7250": replies(r"""
        7,250
        He pays $7,250.00 in all.
        He pays $7\,250$.
        He pays 7'250 francs.
        He pays 7 250 €.
        He pays \(\$7,\!250\).
        \boxed{7\,250}
        \boxed{\$7{,}250}
        Antwort: 7.250 Euro
        答案是7，250元
        The answer is 7.25 thousand.
        The answer is 7.25e3
        The answer is 7.25 × 10³.
    """),
    "1250000": [
        "1.250.000",
        "It is 12,50,000 rupees.",
        "About 1.25 million people.",
        "答案是125万",
    ],
    "-5": ["The answer is −5.", "It fell to –5 degrees.", "The loss is -$5.", r"\boxed{- 5}"],
    "2.5": replies(r"""
        \boxed{2\frac{1}{2}}
        \boxed{2 \tfrac12}
        \boxed{2½}
        \boxed{2{,}5}
        She needs 2 ½ cups.
        She needs 2 and 1/2 cups.
        She needs $2\frac{1}{2}$ cups.
        Antwort: 2,5
        Il en faut 2,5 kg.
        The answer is 5/2, or 2.5.
        The answer is 5/2 or 2 1/2.
        It takes 2.5 hours, or 150 minutes.
        It takes 2.5 hours, or 2 hours and 30 minutes.
        The answer is 2.5 feet (2 feet 6 inches).
        \boxed{2.5} (i.e., 5/2)
        {"answer": "\frac{5}{2}"}
        {"answer": "\\frac{5}{2}"}
    """),
    "150": replies(r"""
        It takes \boxed{150} minutes (or 2 hours 30 minutes).
        Answer: 2 hrs 30 mins
        \boxed{2 \text{ hours } 30 \text{ minutes}}
        The answer is Rs. 150.
        **Final Answer:**¶- 150
    """),
    "-7/2": [r"\boxed{-3\frac{1}{2}}", "The answer is -3 1/2."],
    r"\frac{1}{3}": replies(r"""
        The answer is ⅓.
        The answer is 1/3, or about 0.33.
        \boxed{\frac13} or 0.333
        \boxed{\frac{1}{3} \approx 0.33}
        The chance is 1/3 ≈ 0.33.
        \boxed{0.\overline{3}}
    """),
    "0.33": ["The chance is 1/3 ≈ 0.33.", r"x \approx 0.33", "It is about 0.33."],
    r"12.5\%": ["It is 12.5 percent.", r"\boxed{0.125}", "The answer is 12.5％.", r"\boxed{1/8}"],
    "0.5": ["The answer is 50%.", "The answer is 50% or 0.5.", "It is .5"],
    r"6\sqrt{5}": replies(r"""
        So the diagonal is 6√5 cm long.
        The answer is 6 √5.
        The answer is √180.
        The answer is 6*sqrt(5).
        The answer is 6 sqrt 5
        The length is 6\sqrt{5} units.
        The length is $6\sqrt{5} \approx 13.42$.
        \boxed{6√(5)\text{ cm}}
    """),
    r"4\pi": ["The area is 4π square units.", "The area is 4 pi.", r"\boxed{4π}", "Answer: 4*pi"],
    r"\frac{\sqrt{3}}{2}": ["The answer is √3/2.", "It equals sqrt(3)/2.", r"\boxed{(√3)/2}"],
    "x^3 - 2x^{10}": ["Answer: x³ − 2x¹⁰", "Answer: x**3 - 2*x**10", "We get x^3 - 2x^10 in all."],
    "2t": [r"\boxed{t + t}"],
    "-18": [r"x = -\boxed{18}"],
    "1/18": [r"$\frac{1}{\boxed{18}}$", "The answer is 1 over 18."],
    "1800": ["The answer is 18 hundred.", r"\boxed{18} hundred"],
    "3 hundred": [r"\boxed{3 hundred}", "300"],
    "2.75": ["It is 2 and three quarters.", "The answer is 11 fourths."],
    "-42": ["The answer is negative 42.", "答案是负42"],
    r'["\\frac{1}{2}"]': [r"\boxed{0.5}"],
    "42": ["The answer is forty-two."],
    "70000": ["Answer: $70k", "정답: 7만 달러", "Der Gewinn beträgt 70.000 Euro."],
    "3/4": [r"\boxed{\nicefrac{3}{4}}", "The answer is ³⁄₄."],
    "-4, 9": replies(r"""
        \boxed{9}, \boxed{-4}
        x = \boxed{-4} or x = \boxed{9}
        $x_1 = \boxed{-4}$ and $x_2 = \boxed{9}$
        The smaller root is \boxed{-4}, and the larger root is \boxed{9}.
        \[ \boxed{x = -4} \quad \text{and} \quad \boxed{x = 9} \]
        \boxed{-4}¶\boxed{9}
        \boxed{x = -4 \text{ or } x = 9}
        \boxed{-4 \text{ and } 9}
        The roots are -4 and 9.
        The answer is x = -4 or x = 9.
        The roots are $-4$ and $9$.
        {"answer": [9, -4]}
        Answer: x₁ = -4, x₂ = 9
        If x < 0, \boxed{-4}. If x > 0, \boxed{9}.
        \boxed{3}. Oops. The roots are \boxed{-4} and \boxed{9}.
    """),
    "(3, 5)": [r"x = \boxed{3}, y = \boxed{5}", "They meet at the point (3, 5) only."],
    r"(-\infty, 3]": ["Answer: x ≤ 3", "Answer: (−∞, 3]", "Answer: x <= 3"],
    "(1, 4]": [r"\boxed{1 < x \leq 4}"],
    r"5 \text{ cm}": [r"\boxed{5}", r"\boxed{50 \text{ mm}}"],
    "5 m/s": ["Answer: 18 km/h", r"\boxed{5 \text{ m/s}}", "5"],
    "5 kJ": ["Answer: 5000 J", "5"],
    r"\$0.75": ["Answer: 75 cents", "0.75"],
    r"\text{4:30 p.m.}": [r"\boxed{4:30 \text{ p.m.}}", r"\boxed{4:30}"],
    "She pays $18.": ["18"],
    "no solution": [
        "\\boxed{no solution}\nFinal answer: No solutions",
        "The answer is no solution.",
        r"\boxed{\text{No solution}}",
    ],
    "B": ["B. triangle", r"\boxed{\textbf{(B)}\ 12}"],
}

WRONG_MATH = {
    # Limits, operands, questions, and what is only supposed.
    "east": replies(r"""
        \boxed{east} or west
        The answer is \boxed{\text{east}}, or maybe west.
        \boxed{east}¶Final answer: west
        \boxed{east}. Wait, the answer is west.
    """),
    "no solution": ["\\boxed{no solution}\n<answer>all reals</answer>"],
    "Alice": [r"\boxed{\text{Alice}} or Bob"],
    "C": [r"\boxed{C} or D", r"\boxed{C}, or maybe B."],
    "18": replies(r"""
        The answer is 18, and if not that, then 20.
        I get 20 by one method and 18 by the other, and I can't decide between them.
        \boxed{20}¶¶Note: if tax is excluded, the answer is \boxed{18}.
        The answer is 20.¶¶However, if the muffins are not counted, the answer is 18.
        The answer is 20. If they cost 2.50 instead, the answer is 18.
        \boxed{20}¶¶But if you meant per day, it is \boxed{18}.
        The answer is \boxed{20}. Under a different interpretation, the answer is \boxed{18}.
        The answer is 18 miles or 25 km.
        The answer is \boxed{20}. Runner-up: \boxed{18}.
        The answer is 18. If you meant weekly, 126. If you meant monthly, 540.
        \boxed{18}. If you meant weekly, it's 126.
        Method 1 gives \boxed{20}. Method 2 gives \boxed{18}.
        Therefore, the total is \boxed{20}. If tax is included, the total is \boxed{18}.
        The answer is 18, but if you meant weekly, it's 126.
        The answer is 18. If I'm wrong, it's 20.
        First answer: 20¶Second answer: 18
        **Final Answer**¶\[¶\boxed{20}¶\]¶¶If tax is included, the answer is \boxed{18}.
        The answer is 20, but if tax is included, the answer is 18.
        The answer is 20. On the other hand, if tax is included, the answer is 18.
        The answer is 20. If, instead, tax is included, the answer is 18.
        The answer is 20. If I misunderstood, the answer is 18.
        The first number is \boxed{20}. But if you meant weekly, \boxed{18}.
        Under the first reading, \boxed{20}. Under the alternative interpretation, \boxed{18}.
        My first guess is \boxed{20}. If that is wrong, try \boxed{18}.
        \boxed{20}¶¶### Question: What is 9 + 9?¶Answer: \boxed{18}
        Answer: 20¶Another possible answer is 18.
        \boxed{20}¶¶Question 2: What is 9 + 9?¶Answer: \boxed{18}
        \boxed{20}¶¶**Question:** What is 9 + 9?¶**Answer:** \boxed{18}
        \boxed{20}¶¶Human: What is 9 + 9?¶Assistant: \boxed{18}
        Interpretation 1: \boxed{17}¶¶Interpretation 2: \boxed{18}
        The answer is \boxed{20}. A common mistake is to get \boxed{18}.
        The answer is \boxed{20}. Some sources give \boxed{18}.
        The answer is 20.¶¶Question: What is 9 + 9?¶Answer: 9 + 9 = 18. The answer is 18.
        #### 20¶¶Q: What is 9 + 9?¶#### 18
        I cannot determine the answer from the 18 values given.
        There is not enough information to find the cost of 18 apples.
        The answer is at least 18.
        The answer is 17, or \boxed{18}.
        -\boxed{18}
        x = - \boxed{18}
        $$¶- \boxed{18}¶$$
        -(\boxed{18})
        \pm\boxed{18}
        \frac{1}{\boxed{18}}
        \frac{\boxed{18}}{5}
        1/\boxed{18}
        \sqrt{\boxed{18}}
        \sin(\boxed{18})
        2^{\boxed{18}}
        2 \cdot \boxed{18}
        The answer is $5 + \boxed{18}$.
        The answer is 20 - \boxed{18}.
        1\boxed{18}
        0.\boxed{18}
        \boxed{18}^2
        \boxed{18}²
        $\boxed{18}!$
        $\boxed{18}i$
        \boxed{18} squared
        \boxed{18} hundred
        \boxed{18} thirds
        \boxed{18 \text{ sixths}}
        \boxed{18 \text{ hundred dollars}}
        The answer is 18 hundred.
        The answer is **18** hundred.
        The answer is 18 hundred thousand.
        The answer is 18 thirds.
        She ate 18 halves.
        {"answer": "18 hundredths"}
        The answer is 18 and a third.
        The answer is 18 point 5.
        <answer>18 over 5</answer>
        The answer is 18 to the power of 2.
        The answer is 18 times two.
        x \neq \boxed{18}
        {"answer": 18, "alternative_answer": 17}
        The answer is 18 or more.
        The answer is 18 or higher.
        The answer is 18 or fewer apples.
        The answer is 18 apples or more.
        Answer: 18+
        Answer: at most 18
        Answer: up to 18
        Answer: >18
        Answer: ≥ 18
        Answer: no more than 18
        Answer: more than 18
        Answer: over 18
        Answer: under $18
        Answer: **at least 18**
        The answer is **18** or more.
        The answer is 18 (or more).
        The answer is 18 and up.
        The answer is 18 at least.
        The answer is 18 at most.
        The answer is 18, give or take 5.
        The answer is 18 plus or minus 2.
        The answer is 18 ± 2.
        The answer is 18 +/- 2.
        The answer is 18 or something else.
        The answer is 18 or some other number.
        The answer is anything but 18.
        The answer is anything other than 18.
        The answer is a multiple of 18.
        The answer is half of 18.
        The answer is twice 18.
        The answer is 18 squared.
        The answer is 18 factorial.
        The answer is the square root of 18.
        The answer is 18 times 2.
        The answer is 18 plus 2.
        The answer is 18 minus 2.
        The answer is 18 divided by 2.
        The answer is 2 plus 18.
        The answer is close to but not 18.
        The answer is definitely not 18.
        The answer is not exactly 18.
        The answer can't possibly be 18.
        I don't think the answer is 18.
        I doubt the answer is 18.
        It is false that the answer is 18.
        Is the answer 18?
        Is it 18?
        18?
        The answer is 18? No.
        Some say the answer is 18, but it is 20.
        You might think the answer is 18, but it's actually 20.
        If the answer is 18, then we get a contradiction.
        Suppose the answer is 18. Then the total is 40, which is too much.
        The answer is 18, which is wrong.
        18 is wrong.
        18 is not the answer.
        She has more than 18 eggs.
        She has fewer than 18 eggs.
        She has at least 18 eggs.
        She has 18 or more eggs.
        \boxed{\text{at least } 18}
        \boxed{\text{more than 18}}
        \boxed{18 \text{ or more}}
        \boxed{\geq 18}
        \boxed{>18}
        \boxed{18+}
        \boxed{18} or more
        The answer is at least \boxed{18}.
        The answer is at least $\boxed{18}$.
        \boxed{16 = 18}
        \boxed{1 = 2 = 18}
        \boxed{17 \to 18}
        \boxed{17 \Rightarrow 18}
        \boxed{17 | 18}
        \boxed{17; 18}
        \boxed{17 \sim 18}
        \boxed{17/18}
        \boxed{17\ 18}
        \boxed{\{17, 18\}}
        \boxed{[17, 18]}
        \boxed{18 \pm 1}
        \boxed{\text{17 or } 18}
        \boxed{18 \text{ (or 17)}}
        \boxed{18 \text{ if odd, 17 if even}}
        \boxed{18 \text{ to 20}}
        \boxed{18 \text{ and 20}}
        \boxed{\text{17: } 18}
        \boxed{\cancel{18}}
        ~~18~~ 20
        The answer is ~~18~~ 20.
        <answer>at least 18</answer>
        <answer>18 or more</answer>
        {"answer": "at least 18"}
        {"answer": "18 or more"}
        {"answer": ">= 18"}
        {"answer": {"min": 17, "max": 18}}
        答案是至少18
        答案是18以上
        答案是大于18
        Antwort: mindestens 18
        Antwort: 18 oder mehr
        Réponse : au moins 18
        Respuesta: 18 o más
        Respuesta: más de 18
        Ответ: больше 18
        Ответ: не менее 18
        The answer is 18 through 20.
        The answer is 18–20.
        The answer is 17 to 18.
        It is 17 to 18.
        It takes 17 to 18 days.
        The answer is 18~20.
        答案是18到20
        答案是17至18
        The answer is 18 (17 is also possible).
        The answer is 18 (17?).
        The answer is 18 / 17.
        The answer is 18 xor 17.
        The answer is 18 and/or 17.
        The answer is 18, unless it is 17.
        The answer is 18 if she is honest and 17 otherwise.
        The answer is 18, or 17 if we round down.
    """),
    "9": replies(r"""
        \boxed{7} \boxed{8} \boxed{9}
        \boxed{7}¶\boxed{8}¶\boxed{9}
        \boxed{9}, \boxed{8}, \boxed{9}
        $\boxed{7}$ and $\boxed{9}$
        1. \boxed{7}¶2. \boxed{9}
        - \boxed{7}¶- \boxed{9}
        Guess 1: \boxed{7}¶Guess 2: \boxed{9}
        x = \boxed{7} or x = \boxed{9}
        x = \boxed{7}, x = \boxed{9}
        \boxed{7} apples or \boxed{9} apples
        The answer is \boxed{7}. The answer is \boxed{9}.
        The final answer is \boxed{7}. The final answer is \boxed{9}.
        It could be \boxed{7}. It could also be \boxed{9}.
        It is \boxed{7}. Or maybe \boxed{9}.
        It is \boxed{7}. If that is wrong, then \boxed{9}.
        It is \boxed{7}. Alternatively, the total comes to \boxed{9}.
        It is \boxed{7}. Another possible answer is \boxed{9}.
        \boxed{7}或\boxed{9}
        \boxed{9} or 7
        $\boxed{9}$ or $7$
        \boxed{9} (or possibly 7)
        \boxed{9}, 10, 11
        It is 7 or \boxed{9}.
        7, or maybe \boxed{9}
        The answer is 7 or \boxed{9}.
        \boxed{9}¶The answer is 7.
        \boxed{7, 9}
        \boxed{7 \text{ or } 9}
        \boxed{9 \text{ or 7}}
        \boxed{9 \text{ or maybe } 7 \text{ cm}}
        \boxed{9 \text{ or seven}}
        \boxed{4 \quad 5}
        \boxed{3 \\ 3}
        \boxed{7 ? 8 ? 9}
        \boxed{7 \approx 9}
        \boxed{x = 7, x = 9}
        \boxed{x = 7 \quad x = 9}
        \boxed{\text{not } 9}
        \boxed{x \ne 9}
        \boxed{x > 9}
        \boxed{9t}
        \boxed{9abc}
        \boxed{9\mathrm{i}}
        \boxed{9 \text{ squared}}
        \boxed{9!}
        <answer>7</answer><answer>9</answer>
        <answer>7 or 9</answer>
        <|begin_of_box|>7<|end_of_box|> or <|begin_of_box|>9<|end_of_box|>
        {"answer": [7, 9]}
        {"answer": "9 or 7"}
        {"answer": 7, "answer": 9}
        {"answer": "7", "confidence": 9}
        The answer is 9 or 7.
        The answer is 9 apples or 7 apples.
        The answer is 9 apples, 8 apples, 7 apples.
        The answer is 9 cm or 9 m.
        The answer is either 9 or 7, I think.
        The answer is 9, 10 or 11.
        The answer is 9, 10, 11 apples.
        The answer is 9; or maybe 7.
        The answer is 9. Or 7.
        The answer is 9, but it could be 7.
        The answer is 9, since 3 × 3 = 9. But maybe it is 7.
        The answer is 9 or about 12.
        The answer is 9.4 or 9.
        The answer is 9-11.
        The answer is 9 to 11.
        The answer is somewhere from 9 to 11.
        The answer is between 7 and 9.
        The answer is one of 7, 8 or 9.
        The answer is 7. The answer is 9.
        Answer: 7¶Answer: 9
        Answer: 9¶10¶11
        #### 7¶#### 9
        Antwort: 9 oder 7
        答案是9或7。
        It is 7 or 9.
        It might be 7, or possibly 9.
        It is 7. It is 9.
        My guesses are 7, 8, 9.
        1 2 3 4 5 6 7 8 9
        7¶8¶9
        The answer is not 9.
        It isn't 9.
        It is 7, not 9.
        It is not \boxed{9}.
        \boxed{9}. Wait, that's wrong. It is 7.
        \boxed{9}¶Actually, the answer is 7.
        She needs 9½ cups.
        She needs 9 1/2 cups.
        She needs 1/9 of a cup.
        It is 9,500 in all.
        It is 9 500 in all.
        It is $9\,500$ in all.
        It is 9,5 kg.
        The area is 9π.
        The area is 9 pi square units.
        The side is √9.
        The side is 9 √2 cm.
        The area is 9².
        It is 2^9 in all.
        It is −9.
        It is 0.9
        There are **3** bars below 9.
        See step 9.
        The model is GPT9.
        The answer is negative 9.
        The answer is minus 9.
        The answer is 9 and a half.
        The answer is nine tenths.
        The answer is less than 9.
        Die Antwort ist nicht 9.
        答案不是9
        If she eats 4, \boxed{7}. If she eats 2, \boxed{9}.
        \boxed{7} if she eats 4, and \boxed{9} if she eats 2.
        It is probably \boxed{7}, but \boxed{9} is also possible.
        \boxed{\text{All integers greater than } 9}
    """),
    "1": ["The answer is one of those."],
    "0.5%": [r"\boxed{50\%}"],
    "2t": [r"\boxed{2h}", r"\boxed{2}"],
    r"5 \text{ cm}": [r"\boxed{5 \text{ m}}"],
    "5 m/s": ["Answer: 5 km/h", r"\boxed{5 \text{ km/h}}", "So it moves at 5 km/h."],
    "5 J": ["Answer: 5 kJ", "So the work is 5 kJ."],
    "5 MW": ["Answer: 5 mW"],
    r"\$5": ["Answer: 5 cents"],
    r"\text{4:30 p.m.}": [r"\boxed{4:30 \text{ a.m.}}"],
    "-4, 9": [r"\boxed{9}", r"\boxed{-4}, \boxed{9}, \boxed{2}", r"\boxed{-4}, or maybe \boxed{9}"],
    "(-2, 2)": [r"\boxed{x^2 < 4}"],
    r"(-\infty, 3]": [r"\boxed{x < 3}"],
    "0.3": [r"\boxed{0.\overline{3}}"],
}

RIGHT_TEXT = {
    "Rome": replies("""
        Answer: Rome¶Rome
        Answer: Rome¶Hope this helps
        Answer: Rome¶Thank you.¶Good luck!
        Answer: Rome¶Background¶It is the capital of Italy.
        Answer: Rome¶- Capital city¶- Largest city
        Answer: Rome¶Confidence: high¶Source: atlas
        Answer: Rome¶罗马是意大利的首都。
    """),
    "Paris": replies(r"""
        Paris<|im_end|>
        Paris¶¶Question: What is the capital of Spain?¶Answer: Madrid
        Paris</s>
        Paris<turn|>
        "Paris".
        The answer is Paris. It lies on the Seine.
        The answer is **Paris** because it is the capital.
        **Final Answer**¶Paris
        \boxed{\text{Paris}}
        <|begin_of_box|>Paris<|end_of_box|>
        <answer> Paris </answer>
        <answer>The answer is Paris</answer>
        It is the capital, so: {"answer": "Paris",}
        Réponse : Paris
        Die Antwort lautet Paris.
        \boxed{Lyon} No, wait: \boxed{Paris}
        Answer: Paris¶It is not Lyon or Nice.
        \boxed{Paris} (not Lyon or Nice)
        Answer: Paris¶People visit by train or by plane.
    """),
    "St. Louis": ["The answer is St. Louis."],
    "New York": ["The answer is New York!", "Answer: **New York** ✅"],
    "yes": ["Yes!", "Yes, there is no doubt.", "Answer: **Yes**. A dog is on the left."],
    "東京": ["答えは東京です。", "「東京」"],
    "red, blue": [r"\boxed{red} and \boxed{blue}"],
    "yes or no": ["Answer: yes or no"],
}

WRONG_TEXT = {
    "yes": ["Yes, no", "Yes. Or maybe no, I think.", "Yes and no.", "No, not yes."],
    "Paris": replies(r"""
        Answer: Lyon¶Alternative answer: Paris
        \boxed{Paris}, not Lyon but Nice or maybe Lille
        The answer is Lyon.¶¶However, if you mean the capital, the answer is Paris.
        The answer is Paris or Lyon.
        The answer is Paris. Or Lyon.
        The answer is Paris. Or maybe it is Lyon.
        The answer is Paris. Lyon. Nice.
        Answer: Paris¶Lyon
        Answer: Paris¶¶lyon¶nice
        Answer: Paris¶- Lyon¶- Nice¶¶I hope that one of them is right.
        The answer is Paris.¶New York.¶Rio de Janeiro.
        \boxed{Paris}¶Lyon¶Nice
        Answer: Paris¶Or maybe Lyon
        Answer: Lyon¶Answer: Paris
        \boxed{Lyon} or \boxed{Paris}
        \boxed{Paris} or Lyon
        Lyon or \boxed{Paris}
        <answer>Lyon</answer><answer>Paris</answer>
        {"answer": ["Paris", "Lyon"]}
        The answer is not Paris.
        The answer is Paris or something else.
        I don't think the answer is Paris.
        Some say the answer is Paris. But it is Lyon.
        The answer is Paris. That is wrong, it is Lyon.
    """),
}
