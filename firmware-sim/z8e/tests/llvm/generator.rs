//! Generates C programs that terminate, have no undefined behaviour and do not depend on the byte order.

use fastrand::Rng;

const FUNCTION_COUNT: usize = 5;
/// More than the four that are passed in registers.
const VARIABLE_COUNT: usize = 6;
const ARRAY_TYPES: [&str; 5] = ["int8_t", "uint8_t", "int16_t", "uint16_t", "uint32_t"];
const COMPARISONS: [&str; 6] = ["<", "<=", "==", "!=", ">=", ">"];
/// In each form, `A` and `B` are operands of type `uint32_t`, and `~~` is a comparison.
const EXPRESSION_FORMS: &[&str] = &[
    "A + B",
    "A - B",
    "A * B",
    "A & B",
    "A | B",
    "A ^ ~B",
    "A / (B | 1)",
    "A % (B | 1)",
    "(int32_t)(A | 1) / ((int16_t)B | 1)",
    "A << (B & 31)",
    "A >> (B & 31)",
    "(int32_t)A >> (B & 31)",
    "A ~~ B",
    "(int32_t)A ~~ (int32_t)B",
    "A ~~ B ? v0 : v1",
    "(int32_t)A ~~ 0 ? B : v2",
    "(int8_t)A + (uint32_t)(int16_t)B",
    "(uint8_t)A - (uint16_t)B",
    "__builtin_popcount(A) + __builtin_clz(B | 1)",
    "__builtin_ctz(A | 0x80000000) ^ __builtin_bswap32(B)",
    "(join_words(A, v3) + join_words(B, v4)) >> 32",
    "(join_words(A, v3) - join_words(v4, B)) >> 24",
    "join_words(A, v3) ~~ join_words(B, v4)",
    "(int64_t)join_words(v0, A) ~~ (int64_t)join_words(v5, B)",
];

struct Generator {
    random: Rng,
    /// The index of the current function, which calls only the earlier ones.
    function_index: usize,
}

impl Generator {
    fn choose_text(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.usize(..choices.len())]
    }

    /// Returns a number that is often at the limit of an immediate field or of a signed type.
    fn generate_constant(&mut self) -> String {
        let value = match self.random.u8(..4) {
            0 => self.random.u32(..),
            1 => self.random.u32(..40),
            2 => (self.random.u32(..) << 16).rotate_left(16 * self.random.u32(..2)),
            _ => (1u32 << self.random.u32(..32)).wrapping_sub(self.random.u32(..3)),
        };
        format!("{:#x}u", if self.random.u8(..4) == 0 { !value } else { value })
    }

    fn generate_variable(&mut self) -> String {
        format!("v{}", self.random.usize(..VARIABLE_COUNT))
    }

    fn generate_lvalue(&mut self) -> String {
        match self.random.u8(..3) {
            0 => format!("array_{}[{} & 15]", self.choose_text(&ARRAY_TYPES), self.generate_variable()),
            _ => self.generate_variable(),
        }
    }

    fn generate_expression(&mut self, depth: u32) -> String {
        match self.random.u8(..8) {
            0 => self.generate_constant(),
            1..3 => format!("(uint32_t){}", self.generate_lvalue()),
            _ if depth == 0 => self.generate_variable(),
            _ => {
                let form = self.choose_text(EXPRESSION_FORMS).replace("~~", self.choose_text(&COMPARISONS));
                let [left, right] = [(); 2].map(|()| self.generate_expression(depth - 1));
                format!("(uint32_t)({})", form.replace('A', &left).replace('B', &right))
            }
        }
    }

    fn generate_call(&mut self, callee_count: usize) -> String {
        let arguments = [(); VARIABLE_COUNT].map(|()| self.generate_expression(1));
        format!("function{}({})", self.random.usize(..callee_count), arguments.join(", "))
    }

    fn generate_block(&mut self, depth: u32) -> String {
        let statements = (0..self.random.usize(1..4)).map(|_| self.generate_statement(depth));
        format!("{{\n{}}}\n", String::from_iter(statements))
    }

    fn generate_statement(&mut self, depth: u32) -> String {
        let (value, variable) = (self.generate_expression(3), self.generate_variable());
        match self.random.u8(..if depth == 0 { 5 } else { 9 }) {
            0..5 => format!("{} ^= {value};\n", self.generate_lvalue()),
            5 => format!(
                "if ({value} & 1) {} else {}",
                self.generate_block(depth - 1),
                self.generate_block(depth - 1)
            ),
            6 => format!(
                "for (uint32_t i = {value} % 4; i != 0; {variable} += i--) {}",
                self.generate_block(depth - 1)
            ),
            7 => {
                let cases = (0..4).map(|case| format!("case {case}: {}", self.generate_statement(0)));
                format!(
                    "switch ({value} % 5) {{\n{}}}\n",
                    Vec::from_iter(cases).join(["", "break;\n"][depth as usize % 2])
                )
            }
            _ if self.function_index == 0 => format!("{variable} = {value};\n"),
            _ => format!("{variable} += {};\n", self.generate_call(self.function_index)),
        }
    }
}

/// Returns the source of the program for `seed`.
pub fn generate_program(seed: u64) -> String {
    let mut generator = Generator { random: Rng::with_seed(seed), function_index: 0 };
    let mut source = String::from("#include \"oracle.h\"\n");
    for name in ARRAY_TYPES {
        let values = [(); 16].map(|()| generator.generate_constant());
        source += &format!("{name} array_{name}[16] = {{{}}};\n", values.join(", "));
    }
    let parameters = Vec::from_iter((0..VARIABLE_COUNT).map(|index| format!("uint32_t v{index}"))).join(", ");
    for index in 0..FUNCTION_COUNT {
        generator.function_index = index;
        let body = String::from_iter((0..4).map(|_| generator.generate_statement(2)));
        source += &format!("NOINLINE uint32_t function{index}({parameters})\n{{\n{body}");
        source += "return v0 ^ v1 << 1 ^ v2 >> 1 ^ v3 + v4 - v5;\n}\n";
    }
    source += "int main(void)\n{\nfor (uint32_t i = 0; i < 16; i++) {\n";
    for index in 0..FUNCTION_COUNT {
        let arguments = [(); VARIABLE_COUNT]
            .map(|()| format!("{} + array_uint32_t[i] * (i & 3)", generator.generate_constant()));
        source += &format!("emit(function{index}({}));\n", arguments.join(", "));
    }
    source.extend(ARRAY_TYPES.map(|name| format!("emit(array_{name}[i]);\n")));
    source + "}\n}\n"
}
