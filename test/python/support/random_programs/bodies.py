"""Random bodies of te.map, whose functions stay inside their domains and well conditioned."""

FLOAT_PREDICATES = ("oeq", "ogt", "oge", "olt", "ole", "one", "ord")
FLOAT_PREDICATES += ("ueq", "ugt", "uge", "ult", "ule", "une", "uno")
UNSIGNED_PREDICATES = ("eq", "ne", "ult", "ule", "ugt", "uge")
SIGNED_PREDICATES = ("slt", "sle", "sgt", "sge")


class Body:
    """Each step computes a scalar, mostly of those that nothing has read yet.

    An `exact` body gives the same bits on every device. A `smooth` one has no jumps, so that its
    gradient can be compared with finite differences. A `quick` one may take the coarse tanh.
    """

    def __init__(self, random, types, *, exact, smooth, quick):
        self.random, self.smooth, self.lines = random, smooth, []
        self.scalars = {"f32": [], "i32": [], "i1": []}
        self.unread = []
        for index, type_ in enumerate(types):
            self.keep(f"%a{index}", type_)
        self.steps = [self.arithmetic] * 4 + [self.kink, self.root, self.select, self.integer]
        self.steps += [self.transcendental] * (0 if exact else 4)
        self.exact, self.quick = exact, quick

    def keep(self, name, type_):
        self.scalars[type_].append(name)
        self.unread.append((name, type_))

    def emit(self, op, *operands, type_="f32"):
        name = f"%s{len(self.lines)}"
        self.lines.append(f"{name} = {op} {', '.join(operands)} : {type_}")
        return name

    def number(self, value):
        return self.emit("arith.constant", f"{value:.8e}")

    def scale(self, index, factor):
        """Puts a multiple of a float argument in its place."""
        scaled = self.emit("arith.mulf", f"%a{index}", self.number(factor))
        self.scalars["f32"].remove(f"%a{index}")
        self.unread.remove((f"%a{index}", "f32"))
        self.keep(scaled, "f32")

    def take(self, type_="f32"):
        unread = [entry for entry in self.unread if entry[1] == type_]
        if unread:
            self.unread.remove(entry := self.random.choice(unread))
            return entry[0]
        if self.scalars[type_] and self.random.random() < 0.7:
            return self.random.choice(self.scalars[type_])
        if type_ == "f32":
            return self.number(self.random.choice([0, 1, -1, 0.5, 2, -0.3]))
        if type_ == "i32":
            return self.emit("arith.constant", str(self.random.randint(-3, 9)), type_="i32")
        return self.condition()

    def grow(self, count):
        for _ in range(count):
            self.keep(self.random.choice(self.steps)(), "f32")

    def finish(self, type_):
        """A scalar to yield. Floats take up whatever is still unread."""
        if type_ == "i1":
            return self.condition()
        if type_ == "i32":
            return self.integer_arithmetic()
        while any(each != "f32" for _, each in self.unread):
            is_integer = any(each == "i32" for _, each in self.unread)
            self.keep(self.integer() if is_integer else self.select(), "f32")
        total = self.take()
        while self.unread:
            total = self.emit(self.random.choice(["arith.addf", "arith.subf"]), total, self.take())
        return total

    def positive(self):
        x = self.take()
        return self.emit("math.fma", x, x, self.number(0.5))

    def bounded(self):
        below = self.emit("arith.minimumf", self.take(), self.number(2))
        return self.emit("arith.maximumf", below, self.number(-3))

    def approximately(self, operand):
        return operand + " fastmath<afn>" * (not self.exact and self.random.random() < 0.3)

    def arithmetic(self):
        kind = self.random.choice(["addf", "subf", "mulf", "mulf", "divf", "negf", "fma"])
        if kind == "fma":
            return self.emit("math.fma", self.take(), self.bounded(), self.take())
        if kind == "negf":
            return self.emit("arith.negf", self.take())
        if kind == "divf":
            return self.emit("arith.divf", self.take(), self.approximately(self.positive()))
        return self.emit(f"arith.{kind}", self.take(), self.take())

    def kink(self):
        kind = self.random.choice(["maximumf", "minimumf", "maxnumf", "minnumf", "absf"])
        if kind == "absf":
            return self.emit("math.absf", self.take())
        return self.emit(f"arith.{kind}", self.take(), self.take())

    def root(self):
        return self.emit("math.sqrt", self.positive())

    def transcendental(self):
        kind = self.random.choice(
            ["rsqrt", "log", "log1p", "exp", "sin", "cos", "tanh", "erf", "powf"]
        )
        if kind == "powf":
            base = self.emit("arith.addf", self.bounded(), self.number(3.5))
            return self.emit("math.powf", base, self.emit("math.tanh", self.take()))
        if kind in ("rsqrt", "log", "log1p"):
            return self.emit(f"math.{kind}", self.positive())
        if kind == "tanh":
            return self.emit("math.tanh", self.take() + " fastmath<afn>" * self.quick)
        return self.emit(f"math.{kind}", self.take() if kind == "erf" else self.bounded())

    def condition(self):
        if len(self.scalars["i1"]) > 0 and self.random.random() < 0.4:
            other = self.random.choice(self.scalars["i1"])
            compare = f"arith.cmpi {self.random.choice(UNSIGNED_PREDICATES)},"
            op = self.random.choice(["arith.andi", "arith.ori", "arith.xori", compare])
            return self.emit(op, self.take("i1"), other, type_="i1")
        if self.smooth or self.random.random() < 0.3:
            predicate = self.random.choice(UNSIGNED_PREDICATES + SIGNED_PREDICATES)
            operands = self.take("i32"), self.take("i32")
            return self.emit(f"arith.cmpi {predicate},", *operands, type_="i32")
        predicate = self.random.choice(FLOAT_PREDICATES)
        return self.emit(f"arith.cmpf {predicate},", self.take(), self.take())

    def select(self):
        return self.emit("arith.select", self.take("i1"), self.take(), self.take())

    def integer_arithmetic(self):
        kind = self.random.choice(
            ["addi", "subi", "muli", "maxsi", "minsi", "andi", "ori", "xori", "extui", "select"]
        )
        if kind == "extui":
            return self.emit("arith.extui", self.take("i1"), type_="i1 to i32")
        operands = [self.take("i1")] if kind == "select" else []
        operands += [self.take("i32"), self.take("i32")]
        return self.emit(f"arith.{kind}", *operands, type_="i32")

    def integer(self):
        """A float of the order of one that integers decide."""
        if self.random.random() < 0.2:
            return self.emit("arith.uitofp", self.take("i1"), type_="i1 to f32")
        mask = self.emit("arith.constant", "7", type_="i32")
        small = self.emit("arith.andi", self.integer_arithmetic(), mask, type_="i32")
        if is_signed := self.random.random() < 0.5:
            middle = self.emit("arith.constant", "4", type_="i32")
            small = self.emit("arith.subi", small, middle, type_="i32")
        converted = self.emit(f"arith.{'si' if is_signed else 'ui'}tofp", small, type_="i32 to f32")
        return self.emit("arith.mulf", converted, self.number(0.25))
